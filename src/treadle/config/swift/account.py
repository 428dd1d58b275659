"""Reads the values of an ms-swift config, and accounts for every key that it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from treadle.config.checks import Config
from treadle.config.roles import RolloutConfig, TeacherConfig, TrainConfig
from treadle.config.section import Section
from treadle.config.swift.keys import DEFAULTS, IDLE, ONLY
from treadle.config.yaml_text import Key, Origins
from treadle.errors import InputError, suggest

ROLES: dict[str, type[Section]] = {"train": TrainConfig, "rollout": RolloutConfig, "teacher": TeacherConfig}
Verdict = Literal["mapped", "no effect", "unsupported"]
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Entry:
    key: str
    verdict: Verdict
    detail: str
    place: str


def is_theirs(key: Key) -> bool:
    """Whether an override names a key of ms-swift's, and so applies before converting. Treadle's apply afterwards."""
    if key[0] in ROLES and len(key) > 1:
        return key[1] not in ROLES[key[0]].model_fields
    return key[0] not in Config.model_fields


def require_support(account: list[Entry]) -> None:
    if refused := [entry for entry in account if entry.verdict == "unsupported"]:
        lines = [f"{it.place and f'{it.place}: '}{it.key} is unsupported: {it.detail}." for it in refused]
        raise InputError("\n".join([*lines, f"To train without a key, add an override such as {refused[0].key}=null."]))


class Account:
    """`ours` are the overrides that will be applied to the result, by their dotted keys."""

    def __init__(self, values: Mapping[str, Any], origins: Origins, ours: Mapping[str, Any]) -> None:
        self.ours = ours
        self.native: dict[str, Any] = {}
        self.origins: Origins = {(): origins[()]} if () in origins else {}
        self._places = origins
        self._given: dict[Key, Any] = {(key,): value for key, value in values.items() if key not in ROLES}
        for role in ROLES:
            block = values.get(role) or {}
            if not isinstance(block, Mapping):
                raise self._error((role,), "should be a mapping of keys")
            self._given |= {(role, key): value for key, value in block.items()}
        self._given = {tuple(map(str, key)): value for key, value in self._given.items() if value is not None}
        self._verdicts: dict[Key, tuple[Verdict, str]] = {}
        self._targets: dict[Key, list[str]] = {}
        self._read: list[Key] = []  # Since the last `put`.

    def __call__(self, name: str, role: str = "train") -> Any:
        """Read a key: the role's own value, else the shared one, else the default. The next `put` is its target."""
        default = DEFAULTS[name]
        kind, default = (default, None) if isinstance(default, type) else (type(default), default)
        if (key := self._find(name, role)) is None:
            return [] if kind is list else default
        self._read.append(key)
        value = self._given[key]
        try:
            return TypeAdapter(kind, config=_LENIENT).validate_python(
                [value] if kind is list and not isinstance(value, list) else value
            )
        except ValidationError as error:
            raise self._error(key, f"is {value!r:.80}, but {error.errors()[0]['msg'].removeprefix('Input ')}") from None

    def put(self, target: str, value: Any) -> None:
        *above, last = path = tuple(target.split("."))
        for key in self._read:
            self._targets.setdefault(key, []).append(target)
            self.origins[path] = f"{self._places.get(key, 'the config')} ({'.'.join(key)})"
        self._read = []
        if value is not None:
            section = self.native
            for name in above:
                section = section.setdefault(name, {})
            section[last] = value

    def rule(self, name: str, verdict: Verdict, detail: str, role: str = "train") -> None:
        key = self._find(name, role) or (name,)
        self._verdicts[key] = (verdict, detail)
        self._read = [other for other in self._read if other != key]

    def rule_if_given(self, name: str, verdict: Verdict, detail: str) -> None:
        if self._find(name, "train"):
            self.rule(name, verdict, detail)

    def wrong(self, name: str, problem: str, role: str = "train") -> InputError:
        return self._error(self._find(name, role) or (name,), problem)

    def overridden(self, name: str, role: str) -> bool:
        return self._places.get(self._find(name, role) or (), "").startswith("the override")

    def entries(self) -> Iterator[Entry]:
        for key in self._given | self._verdicts:
            yield Entry(".".join(key), *self._verdict(key), self._places.get(key, self._places.get((), "")))

    def _verdict(self, key: Key) -> tuple[Verdict, str]:
        name = key[-1]
        if key in self._verdicts:
            return self._verdicts[key]
        if key in self._targets:
            return "mapped", ", ".join(dict.fromkeys(self._targets[key]))
        if name in IDLE or name in DEFAULTS:
            return "no effect", IDLE.get(name, "nothing in this run reads it there")
        if name in ONLY:
            value, reason = ONLY[name]
            matches = str(self._given[key]).lower() in _spellings(value)
            return "no effect" if matches else "unsupported", reason
        advice = suggest(name, [*DEFAULTS, *IDLE, *ONLY, *Config.model_fields])
        hint = f"{advice} " if advice.endswith("?") else ""
        return "unsupported", f"{hint}Treadle does not know it, and it may change the result"

    def _find(self, name: str, role: str) -> Key | None:
        return next((key for key in ((role, name), (name,)) if key in self._given), None)

    def _error(self, key: Key, problem: str) -> InputError:
        place = self._places.get(key, self._places.get(()))
        return InputError(f"{f'{place}: ' if place else ''}{'.'.join(key)} {problem}.")


def _spellings(value: Any) -> set[str]:
    return {str(value).lower(), f"{value}.0"}
