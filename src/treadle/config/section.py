"""What every section of the config has in common: frozen, typed, and with no unknown keys."""

import os
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from treadle.errors import suggest

Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
File = Annotated[Text, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
OneOrMany = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])


class KeyProblem(ValueError):
    """A validator's error about one key of its section, so that the message can give that key's line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key
        self.problem = problem


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if given is None:  # A heading whose keys are all commented out.
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise KeyProblem(str(key), f"is not a known key. {cls._advice(str(key))}")
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any, info: ValidationInfo) -> Any:
        # Python would take true as the number 1.
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("cannot be true or false")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def changed(self) -> list[str]:
        """The keys that are not at their defaults."""
        return [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]

    @classmethod
    def _advice(cls, key: str) -> str:
        """Where a key that is right but misplaced belongs, or else the nearest spelling."""
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"Did you mean `{name}.{key}`?"
        return suggest(key, cls.model_fields)
