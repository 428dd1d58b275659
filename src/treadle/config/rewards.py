"""The keys of one reward."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_serializer, model_validator

from treadle.config.agents import reference_to
from treadle.config.section import Section, Text


class RewardConfig(Section):
    name: Text | Callable[..., Any]
    """A built-in, `file.py:function` or `module:function`, or a URL. From Python, also the function itself."""
    label: Text | None = None
    """Its name in the metrics, when that should not be the function's."""
    args: dict[str, Any] = {}
    """Fixed arguments for the function."""
    key: Text | None = None
    """Which entry is the score, when it returns a dict. The default is `score`, or else `reward`."""
    completions: Literal["auto", "text", "messages"] = "auto"
    """What a batch function gets. `auto` is messages if the row's prompt is a list of them, but text for an `ORM`."""
    weight: float = 1.0
    """An episode's reward is the weighted sum of its scores."""
    timeout: PositiveFloat = 30.0
    """Seconds for one call, not counting its wait for a worker."""
    workers: PositiveInt = 2
    """Processes that run this reward, each one call at a time."""
    on_failure: float | Literal["skip", "stop"] = "skip"
    """What an exception or a timeout means: that score, leaving the episode out, or stopping the run."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) or callable(given) else given

    @field_serializer("name")
    def _name_as_text(self, name: object) -> str:
        return self.reference

    @property
    def reference(self) -> str:
        """`name` as text, even when it is a function."""
        return reference_to(self.name)
