"""From a YAML file or a dict, and dotted overrides, to a `Config` or an error that names the line and the key."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from treadle.config.schema import Config
from treadle.config.section import KeyProblem
from treadle.config.text import read_text
from treadle.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Key = tuple[str, ...]


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-6` is a number, and a repeated key is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_NUMBERS = {
    "tag:yaml.org,2002:int": r"[-+]?(0|[1-9][\d_]*)$",
    "tag:yaml.org,2002:float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf|\.nan)$",
}
# YAML 1.1 would read `010` as 8, `1:30` as 90, and a folder called `2026-01-02` as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag not in _NUMBERS and not tag.endswith("timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _form in _NUMBERS.items():
    _Loader.add_implicit_resolver(_tag, re.compile(_form), list("-+.0123456789"))


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Overrides look like `optimizer.lr=2e-5`, and apply in order."""
    if isinstance(source, Config) and not overrides:
        return source
    origins: dict[Key, str] = {}
    if isinstance(source, Config):
        values = source.model_dump(exclude_unset=True) | {"rewards": [dict(reward) for reward in source.rewards]}
    elif isinstance(source, Mapping):
        values = dict(source)
    else:
        values, origins = _read_file(Path(source))
    for override in overrides:
        key, value = _parse_override(override)
        values = _with(values, key, value)
        origins = {known: place for known, place in origins.items() if known[: len(key)] != key}
        origins[key] = f"the override {override}"
    try:
        return Config.model_validate(values := {"data": {}} | values)
    except ValidationError as error:
        raise InputError(_explain(error.errors(), values, origins)) from None


def _read_file(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    text = read_text(path)
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        opened = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise InputError(f"{path}:{line}: this is not valid YAML: {error.problem}{opened}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping with at least `model`, `data` and `rewards`.")
    lines = _lines(yaml.compose(text, _Loader), (), set())
    origins = {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()}
    return {"output_dir": f"runs/{path.stem}"} | values, origins


def _lines(node: Any, above: Key, seen: set[int]) -> dict[Key, int]:
    """The line of each key below `node`. An alias is not followed twice."""
    if id(node) in seen or isinstance(node, yaml.ScalarNode):
        return {}
    seen.add(id(node))
    lines: dict[Key, int] = {}
    for index, item in enumerate(node.value):
        name, mark, child = (item[0].value, *item) if isinstance(item, tuple) else (index, item, item)
        key = (*above, str(name))
        lines |= {key: mark.start_mark.line + 1} | _lines(child, key, seen)
    return lines


def _parse_override(override: str) -> tuple[Key, Any]:
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"`{override}` is not an override. Write key=value, such as optimizer.lr=2e-5.")
    structured = text.lstrip().startswith(("[", "{", '"', "'"))
    if not structured and not re.fullmatch(r"[\w.+~-]*", text):
        return key, text  # Prose keeps its colons and hashes.
    try:
        return key, yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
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


def _explain(errors: list[ErrorDetails], values: Any, origins: dict[Key, str]) -> str:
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


def _origin(key: Key, origins: dict[Key, str]) -> str:
    """Where a key was set: at the key itself, in an override below it, or at the nearest key above it."""
    places = [origins.get(key)]
    places += [place for known, place in origins.items() if known[: len(key)] == key]
    places += [origins.get(key[:length]) for length in reversed(range(len(key)))]
    return next((f"{place}: " for place in places if place), "")
