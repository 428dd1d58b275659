"""From a YAML file or a dict, and dotted overrides, to a `Config` or an error that names the line and the key."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from treadle.config import swift
from treadle.config.checks import Config
from treadle.config.data import DataConfig
from treadle.config.rollout import RewardConfig
from treadle.config.section import KeyProblem, Section
from treadle.config.yaml_text import UNREADABLE, Key, Origins, parse, read_file
from treadle.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
AnySection = TypeVar("AnySection", bound=Section)


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Overrides look like `optimizer.lr=2e-5`, and apply in order."""
    if isinstance(source, Config) and not overrides:
        return source
    config, account = load_with_account(source, overrides)
    swift.require_support(account)
    return config


def load_with_account(source: ConfigSource, overrides: Sequence[str] = ()) -> tuple[Config, list[swift.Entry]]:
    """For a config of ms-swift's, also what became of each of its keys."""
    origins: Origins = {}
    defaults: dict[str, Any] = {"data": {}}
    if isinstance(source, Config):
        values = source.model_dump(exclude_unset=True) | {"rewards": [dict(reward) for reward in source.rewards]}
    elif isinstance(source, Mapping):
        values = dict(source)
    else:
        values, origins = read_file(Path(source))
        defaults["output_dir"] = f"runs/{Path(source).stem}"
    account: list[swift.Entry] = []
    if "rlhf_type" in values:
        theirs = [it for it in overrides if swift.is_theirs(_parse_override(it)[0])]
        overrides = [it for it in overrides if it not in theirs]
        ours = {".".join(key): value for key, value in map(_parse_override, overrides)}
        values, origins, account = swift.convert(*_overridden(values, origins, theirs), ours)
    return _checked(Config, *_overridden(defaults | values, origins, overrides)), account


class _Parts(Section):
    """For commands that need no model."""

    data: DataConfig = DataConfig(train="unused")
    rewards: tuple[RewardConfig, ...] = ()


def load_data_config(file: str, overrides: Sequence[str]) -> DataConfig:
    return _checked(_Parts, *_overridden({"data": {"train": file}}, {}, overrides)).data


def load_rewards(given: Sequence[str]) -> tuple[RewardConfig, ...]:
    rewards = [_parse_override(f"rewards={text}")[1] for text in given]
    return _checked(_Parts, {"rewards": rewards}, {}).rewards


def _checked(kind: type[AnySection], values: Any, origins: Origins) -> AnySection:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(error.errors(), values, origins)) from None


def _overridden(values: Any, origins: Origins, overrides: Sequence[str]) -> tuple[Any, Origins]:
    changed = set()
    for override in overrides:
        key, value = _parse_override(override)
        rival = {"steps": "epochs", "epochs": "steps"}.get(".".join(key))
        if value and rival and (rival,) not in changed:
            values = {name: it for name, it in values.items() if name != rival}  # It replaces the file's length.
        changed.add(key)
        values = _with(values, key, value)
        origins = {known: place for known, place in origins.items() if known[: len(key)] != key}
        origins[key] = f"the override {override}"
    return values, origins


def _parse_override(override: str) -> tuple[Key, Any]:
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"`{override}` is not an override. Write key=value, such as optimizer.lr=2e-5.")
    structured = text.lstrip().startswith(("[", "{", '"', "'"))
    if not structured and not re.fullmatch(r"[\w.+~-]*", text):
        return key, text  # Prose keeps its colons and hashes.
    try:
        return key, parse(text)[0]
    except UNREADABLE:
        raise InputError(f"the override {override}: its value is not valid YAML.") from None


def _with(values: Any, key: Key, value: Any) -> Any:
    """A copy of `values` with one key set. The caller's dicts are left as they were."""
    if not key:
        return value
    head, rest = key[0], key[1:]
    if isinstance(values, list | tuple):
        if not head.isdecimal() or int(head) >= len(values):
            raise InputError(f"An override asks for item `{head}` of a list of {len(values)}. Items count from 0.")
        item = values[int(head)]
        if rest and (isinstance(item, str) or callable(item)):  # A reward given by its name alone.
            item = {"name": item}
        return [*values[: int(head)], _with(item, rest, value), *values[int(head) + 1 :]]
    values = values if isinstance(values, Mapping) else {}
    return {**values, head: _with(values.get(head), rest, value)}


def _explain(errors: list[ErrorDetails], values: Any, origins: Origins) -> str:
    """A line for each wrong key. pydantic reports each member of a union apart, so those are joined again."""
    problems: dict[Key, list[str]] = {}
    for error in errors:
        key = _user_key(error, values)
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem):
            problems[(*key, *cause.key.split("."))] = [cause.problem]
        elif error["type"] == "missing":
            problems[(*key, str(error["loc"][-1]))] = ["is missing."]
        elif key in problems:
            problems[key][-1] = problems[key][-1].removesuffix(".")
            problems[key].append(f"or {_wanted(error).removeprefix('should be ')}.")
        else:
            problems[key] = [f"is {repr(error['input'])[:80]}, but {cause or _wanted(error)}."]
    return "\n".join(f"{_origin(key, origins)}{'.'.join(key)} {' '.join(parts)}" for key, parts in problems.items())


def _wanted(error: ErrorDetails) -> str:
    if error["type"] == "model_type":
        return "should be a mapping of keys"
    return re.sub(r"^\w+ |, unable to .*", "", error["msg"])


def _user_key(error: ErrorDetails, values: Any) -> Key:
    """The part of an error's location that the user wrote, without the names of a union's members."""
    key: list[str] = []
    for part in error["loc"]:
        in_mapping = isinstance(values, Mapping) and part in values
        if in_mapping or (isinstance(values, list | tuple) and isinstance(part, int) and part < len(values)):
            values = values[part]
            key.append(str(part))
    return tuple(key)


def _origin(key: Key, origins: Origins) -> str:
    """Where a key was set: at the key itself, in an override below it, or at the nearest key above it."""
    places = [origins.get(key)]
    places += [place for known, place in origins.items() if known[: len(key)] == key]
    places += [origins.get(key[:length]) for length in reversed(range(len(key)))]
    return next((f"{place}: " for place in places if place), "")
