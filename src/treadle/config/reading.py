"""From a YAML file or a dict, and dotted overrides, to a `Config` or an error that names the line and the key."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from treadle.config import swift
from treadle.config.checks import Config, InferenceConfig
from treadle.config.data import DataConfig
from treadle.config.rollout import RewardConfig
from treadle.config.section import KeyProblem, Section
from treadle.config.yaml_text import UNREADABLE, Key, Origins, parse, read_file
from treadle.errors import InputError, summary
from treadle.system.files import MAX_DEPTH

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
AnySection = TypeVar("AnySection", bound=Section)

MAX_OVERRIDES = 1000
MAX_PROBLEMS = 20  # In one message.
# The key that a section's one value stands for.
_BARE = {"algorithm": "name", "teacher": "model", "critic": "model", "environment": "name"}
_SHAPES = {"model_type": "a mapping of keys", "dict_type": "a mapping", "tuple_type": "a list"}


def load_config(source: ConfigSource, overrides: Sequence[str] = (), trains: bool = True) -> Config:
    """Overrides look like `optimizer.lr=2e-5`, and apply in order."""
    if isinstance(source, Config) and not overrides:
        return source
    config, account = load_with_account(source, overrides, trains)
    swift.require_support(account)
    return config


def load_with_account(
    source: ConfigSource, overrides: Sequence[str] = (), trains: bool = True
) -> tuple[Config, list[swift.Entry]]:
    """For a config of ms-swift's, also what became of each of its keys."""
    origins: Origins = {}
    defaults: dict[str, Any] = {"data": {}}
    kind = Config if trains and not isinstance(source, InferenceConfig) else InferenceConfig
    if isinstance(source, Config):
        values = source.model_dump(exclude_unset=True)
        for task in source.tasks.values():  # A dump has only the names of functions.
            values = _with(values, tuple(task.rewards_key.split(".")), [dict(reward) for reward in task.rewards])
    elif isinstance(source, Mapping):
        values = dict(source)
    else:
        values, origins = read_file(Path(source))
        defaults |= {"output_dir": f"runs/{Path(source).stem}"} if trains else {}
    account: list[swift.Entry] = []
    if swift.is_their_config(values):
        theirs = [it for it in overrides if swift.is_theirs(_parse_override(it)[0])]
        overrides = [it for it in overrides if it not in theirs]
        ours = {".".join(key): value for key, value in map(_parse_override, overrides)}
        try:
            values, origins, account = swift.convert(*_overridden(values, origins, theirs), ours)
        except (OverflowError, OSError, RuntimeError) as error:  # A huge number, or a path that cannot be looked up.
            raise InputError(f"{_origin((), origins)}a value of ms-swift's cannot be used. {summary(error)}") from None
    config = _checked(kind, *_overridden(defaults | values, origins, overrides))
    return config.holding(source.objects) if isinstance(source, Config) and source.objects else config, account


class _Parts(Section):
    """For commands that need no model."""

    data: DataConfig = DataConfig()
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
    if len(overrides) > MAX_OVERRIDES:
        raise InputError(f"There are more overrides than the limit of {MAX_OVERRIDES:,}. Put them in the config.")
    changed = set()
    for override in overrides:
        key, value = _parse_override(override)
        rival = {"steps": "epochs", "epochs": "steps"}.get(".".join(key))
        if value and rival and (rival,) not in changed:
            values = {name: it for name, it in values.items() if name != rival}  # It replaces the file's length.
        changed.add(key)
        values = _with(values, key, value)
        origins = {known: place for known, place in origins.items() if known[: len(key)] != key}
        origins[key] = f"the override {override:.200}"
    return values, origins


def _parse_override(override: str) -> tuple[Key, Any]:
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"`{override}` is not an override. Write key=value, such as optimizer.lr=2e-5.")
    if len(key) > MAX_DEPTH:
        raise InputError(f"the override {override:.200}: its key is nested more deeply than the limit of {MAX_DEPTH}.")
    structured = text.lstrip().startswith(("[", "{", '"', "'"))
    if not structured and not re.fullmatch(r"[\w.+~-]*", text):
        return key, text  # Prose keeps its colons and hashes.
    try:
        return key, parse(text)[0]
    except UNREADABLE:
        raise InputError(f"the override {override:.200}: its value is not valid YAML.") from None


def _with(values: Any, key: Key, value: Any) -> Any:
    """A copy of `values` with one key set. The caller's dicts are left as they were."""
    if not key:
        return value
    head, rest = key[0], key[1:]
    if isinstance(values, list | tuple):
        if not re.fullmatch(r"\d{1,9}", head) or int(head) >= len(values):
            raise InputError(f"An override asks for item `{head:.80}` of a list of {len(values)}. Items count from 0.")
        item = values[int(head)]
        if rest and (isinstance(item, str) or callable(item)):  # A reward given by its name alone.
            item = {"name": item}
        return [*values[: int(head)], _with(item, rest, value), *values[int(head) + 1 :]]
    values = values if isinstance(values, Mapping) else {}
    inner = values.get(head)
    if rest and head in _BARE and isinstance(inner, str | type):
        inner = {_BARE[head]: inner}
    if head == "train" and len(rest) > 1 and isinstance(inner, list | tuple):  # A key of one of a mixture's sources.
        inner = [{"source": item} if isinstance(item, str) else item for item in inner]
    return {**values, head: _with(inner, rest, value)}


def _explain(errors: list[ErrorDetails], values: Any, origins: Origins) -> str:
    """A line for each wrong key. pydantic reports each member of a union apart, so those are joined again."""
    problems: dict[Key, str] = {}
    by_key: defaultdict[Key, list[ErrorDetails]] = defaultdict(list)
    for error in errors:
        key = _user_key(error, values)
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem):
            problems[(*key, *cause.key.split("."))] = cause.problem
        elif error["type"] == "missing":
            problems[(*key, str(error["loc"][-1]))] = "is missing."
        else:
            by_key[key].append(error)
    # Where something inside a value is wrong, one member of its union had the right shape. The others do not matter.
    outer = {key[:length] for key in by_key for length in range(len(key))}
    for key, found in by_key.items():
        if key not in outer:
            problems[key] = f"is {found[0]['input']!r:.80}, but {_alternatives(found)}."
    shown = itertools.islice(problems.items(), MAX_PROBLEMS)
    lines = [f"{_origin(key, origins)}{'.'.join(key):.200} {problem}" for key, problem in shown]
    more = len(problems) - len(lines)
    return "\n".join([*lines, f"And {more:,} more."] if more else lines)


def _alternatives(errors: list[ErrorDetails]) -> str:
    """What a value should be. If it has the type of one of a union's members, the other types are left out."""
    right_type = [error for error in errors if not error["type"].endswith("_type")]
    only_literals = all(error["type"] == "literal_error" for error in right_type)
    first, *others = dict.fromkeys(map(_wanted, errors if only_literals else right_type))
    return " or ".join([first, *(other.removeprefix("should be ") for other in others)])


def _wanted(error: ErrorDetails) -> str:
    if cause := error.get("ctx", {}).get("error"):
        return str(cause)
    if shape := _SHAPES.get(error["type"]):
        return f"should be {shape}"
    return re.sub(r"^\w+ |, unable to .*| after validation", "", error["msg"])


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
