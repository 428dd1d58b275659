"""Finds a reward function by its name, and calls it by the names of its parameters. This runs in the workers."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.devices.imports import find
from treadle.errors import InputError, suggest

BUILT_IN = {
    "cosine": "treadle.rewards.maths:cosine",
    "exact": "treadle.rewards.text:exact",
    "f1": "treadle.rewards.text:f1",
    "format": "treadle.rewards.text:format",
    "math": "treadle.rewards.maths:math",
    "regex": "treadle.rewards.text:regex",
    "repetition": "treadle.rewards.text:repetition",
}


@dataclass(frozen=True)
class Signature:
    """What a function must be given, and what it can take. Fixed arguments are in neither."""

    required: frozenset[str]
    accepted: frozenset[str] | None  # None takes everything.


class RewardFunction:
    def __init__(self, name: str | Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._function = _find(name) if isinstance(name, str) else name
        self._args = {**getattr(self._function, "keywords", {}), **args}  # A column must not replace a partial's.
        self._runner = asyncio.Runner()  # One loop for all calls, so that a function can keep a client open.
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._positional = [p for p in named if p.kind == p.POSITIONAL_ONLY]
        names = frozenset(p.name for p in named)
        if not takes_all and (unknown := set(args) - names):
            raise InputError(f"its args name `{min(unknown)}`, which is no parameter. {suggest(min(unknown), names)}")
        required = frozenset(p.name for p in named if p.default is p.empty)
        self.signature = Signature(required - set(self._args), None if takes_all else names - set(self._args))
        if name == "regex" and "pattern" in args:
            try:
                re.compile(args["pattern"])
            except (re.error, TypeError) as error:
                raise InputError(f"args.pattern is not a regular expression: {error}.") from None

    def __call__(self, values: Mapping[str, Any]) -> float | None:
        """A score, or None for no score. Anything else raises."""
        keywords = {**values, **self._args}
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        result = self._function(*positional, **keywords)
        if inspect.isawaitable(result):
            result = self._runner.get_loop().run_until_complete(result)
        score = result.get("score", result) if isinstance(result, Mapping) else result
        if score is None:
            return None
        if not hasattr(score, "__float__") or math.isinf(score):
            raise TypeError(f"A reward returns a finite number, None or a dict with `score`, not {result!r:.100}.")
        return None if math.isnan(score) else float(score)


def _find(name: str) -> Callable[..., Any]:
    place, _, attribute = (reference := BUILT_IN.get(name, name)).rpartition(":")
    if not place:
        raise InputError(f"there is no such built-in. {suggest(name, BUILT_IN)} Name your own as file.py:function.")
    if not callable(function := find(reference)) or inspect.isclass(function):
        raise InputError(f"`{attribute}` in {place} is not a function.")
    return function
