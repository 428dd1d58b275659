"""Data and models that a config is given as Python objects. Each is set aside, and a name stands in for it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel

from treadle.config.data import SourceConfig
from treadle.config.learned import LEARNED
from treadle.config.section import KeyProblem

_MODEL_KEYS = ("model", "teacher", "critic")
_Key = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class InMemory:
    kind: Literal["rows", "model"]
    key: str
    value: Any  # Of a model: the model, and its tokenizer or None.


def take_objects(values: Any) -> tuple[Any, dict[str, InMemory]]:
    """The values with a name in the place of each object, and the objects by those names."""
    taken: dict[str, InMemory] = {}

    def visit(value: Any, key: _Key) -> Any:
        if found := _as_object(value, key):
            taken[name := f"<{found.key}, in memory>"] = found
            return name
        if isinstance(value, dict):
            kind = value.get("name")  # Any other reward's arguments are the user's own.
            own = () if isinstance(kind, str) and kind in LEARNED else ("args", "template", "image")
            return {inner: it if inner in own else visit(it, (*key, inner)) for inner, it in value.items()}
        if type(value) in (list, tuple):
            return type(value)(visit(item, (*key, number)) for number, item in enumerate(value))
        return value

    return visit(values, ()), taken


def _as_object(value: Any, key: _Key) -> InMemory | None:
    dotted = ".".join(map(str, key))
    if _takes_rows(key):
        if key == ("data", "train") and isinstance(value, dict) and any(map(_is_table, value.values())):
            raise KeyProblem(dotted, f"has the splits {', '.join(map(str, value))}. Give one of them.")
        return InMemory("rows", dotted, value) if _is_table(value) or _is_rows(value) else None
    if key and (key[-1] in _MODEL_KEYS or key[:-1] == ("scorers",)):
        pair = value if isinstance(value, list | tuple) and len(value) == 2 else (value, None)
        return InMemory("model", dotted, tuple(pair)) if hasattr(pair[0], "save_pretrained") else None
    return None


def _takes_rows(key: _Key) -> bool:
    if key[:2] == ("data", "train"):
        return all(isinstance(part, int) or part in ("source", "eval") for part in key[2:])
    return key[:2] == ("data", "eval")


def _is_table(value: Any) -> bool:
    """A `Dataset` or a `DataFrame`, told without importing either."""
    return hasattr(type(value), "to_dict") or hasattr(type(value), "features")


def _is_rows(value: Any) -> bool:
    """A list of anything else is one of sources."""
    if not isinstance(value, list | tuple) or not any(isinstance(item, Mapping) for item in value):
        return False
    sources = (isinstance(it, str | os.PathLike) or _is_table(it) or _is_of_a_mixture(it) for it in value)
    return not all(sources)


def _is_of_a_mixture(item: Any) -> bool:
    """A key that is misspelt does not make it a row."""
    if not isinstance(item, Mapping):
        return isinstance(item, SourceConfig)
    meant = [get_close_matches(str(key), SourceConfig.model_fields, n=1, cutoff=0.75) for key in item]
    return all(meant) and ["source"] in meant


def with_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """A config, or any part of one, with each text changed. What stays the same is not copied."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, BaseModel):
        fields = {key: new for key, old in value if (new := with_texts(old, change)) is not old}
        return value.model_copy(update=fields) if fields else value
    if type(value) is dict:
        items = {key: new for key, old in value.items() if (new := with_texts(old, change)) is not old}
        return value | items if items else value
    if type(value) in (list, tuple):
        changed = [with_texts(item, change) for item in value]
        return value if all(new is old for new, old in zip(changed, value, strict=True)) else type(value)(changed)
    return value
