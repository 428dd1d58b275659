"""A reward's worker process: it finds the function by its name, calls it in its own style, and reads its result.

It imports neither torch nor the config, so that it starts quickly.
"""

import asyncio
import inspect
import json
import math
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from treadle.compat import swift
from treadle.errors import InputError, suggest
from treadle.rewards.styles import RewardCall, RewardOptions, Score, Signature, style_of
from treadle.system.imports import find

BUILT_IN = {
    "code": "treadle.rewards.code:CodeReward",
    "cosine": "treadle.rewards.maths:cosine",
    "exact": "treadle.rewards.text:exact",
    "f1": "treadle.rewards.text:f1",
    "format": "treadle.rewards.text:format",
    "math": "treadle.rewards.maths:math",
    "reasoning_gym": "treadle.rewards.generated:score",
    "regex": "treadle.rewards.text:regex",
    "repetition": "treadle.rewards.text:repetition",
}


class RewardFunction:
    def __init__(self, name: str | Callable[..., Any], options: RewardOptions) -> None:
        function = _find(name) if isinstance(name, str) else name
        if inspect.isclass(function):
            function = _built(function, options.args)
            options = RewardOptions({}, options.key, options.completions)
        self._key = options.key
        self._style = style_of(function, options)
        self._runner = asyncio.Runner()  # One loop for all calls, so that a function can keep a client open.
        self.signature = self._style.signature
        if name == "regex" and "pattern" in options.args:
            try:
                re.compile(options.args["pattern"])
            except (re.error, TypeError) as error:
                raise InputError(f"args.pattern is not a regular expression: {error}.") from None

    def __call__(self, call: RewardCall) -> list[Score]:
        result = self._style(call)
        if inspect.isawaitable(result):
            result = self._runner.get_loop().run_until_complete(result)
        if not self.signature.batch:
            result = [result]
        elif isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != len(call.samples):
            raise TypeError(f"A batch reward returns a list of {len(call.samples)} scores here, not {result!r:.100}.")
        return [self._score(one, logged) for one, logged in zip(result, call.logged, strict=True)]

    def _score(self, result: Any, logged: dict[str, Any]) -> Score:
        score, key = result, None
        if isinstance(result, Mapping):
            key = self._key or ("score" if "score" in result else "reward")
            score, logged = result.get(key, result), {**logged, **result}
        if score is not None and (not hasattr(score, "__float__") or math.isinf(score)):
            raise TypeError(
                f"A reward returns a finite number, None or a dict with `{self._key or 'score'}`, not {result!r:.100}."
            )
        parts = {str(name): float(it) for name, it in logged.items() if name != key and _is_finite(it)}
        return Score(None if score is None or math.isnan(score) else float(score), parts)


def _is_finite(value: Any) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "shape", ()) and math.isfinite(value)


def _find(name: str) -> Callable[..., Any]:
    if name.startswith(("http://", "https://")):
        return HttpReward(name)
    reference = BUILT_IN.get(name, name)
    place, _, attribute = reference.rpartition(":")
    if not place:
        known = [*BUILT_IN, "judge", "reward_model"]  # The last two never come here.
        raise InputError(f"there is no such built-in. {suggest(name, known)} Name your own as file.py:function.")
    swift.stand_in()
    function = find(reference, swift.registered)
    if not callable(function):
        raise InputError(f"`{attribute}` in {place} is not a function.")
    return function


def _built(kind: Any, args: Mapping[str, Any]) -> Callable[..., Any]:
    """ms-swift gives a plug-in's constructor all its settings as one `args`."""
    takes_args = "args" in inspect.signature(kind).parameters
    function = kind(args=SimpleNamespace(**args)) if takes_args else kind(**args)
    if not callable(function):
        raise InputError(f"`{kind.__name__}` is not a function, or a class with `__call__`.")
    return function


KEY = "TREADLE_REWARD_KEY"
MAX_REPLY = 1 << 20


class HttpReward:
    def __init__(self, url: str) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+([/?]\S*)?", url):
            raise InputError(f"a URL should be like http://host:8000/score. A key goes in {KEY}.")
        key = os.environ.get(KEY, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(f"{KEY} has a space, or a character that is not ASCII.")
        self._url = url
        self._headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        self._opener = urllib.request.OpenerDirector()  # It has no proxy, and no redirect can carry the key away.
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def __call__(self, prompt: str, completion: str, row: Any, answer: Any = None) -> Any:
        body = {"prompt": prompt, "response": completion, "label": answer, "row": row}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), self._headers)
        with self._opener.open(request) as response:
            text = response.read(MAX_REPLY).decode(errors="replace")
        if response.status != 200:
            raise RuntimeError(f"{self._url} answered {response.status}: {text[:1000]}")
        return json.loads(text)


def load(name: str | Callable[..., Any], options: RewardOptions) -> tuple[RewardFunction, Signature]:
    function = RewardFunction(name, options)
    return function, function.signature
