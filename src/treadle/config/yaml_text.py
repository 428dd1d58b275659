"""YAML as people expect it, within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from treadle.config.text import MAX_DEPTH, read_text
from treadle.errors import InputError

Key = tuple[str, ...]
Origins = dict[Key, str]  # Where each key was set.

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 20_000  # With every alias spelt out.


class _Loader(yaml.SafeLoader):
    """`1e-6` is a number, and a repeated key is a mistake."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, event = self._values, self.peek_event()
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _problem(f"it is nested more deeply than the limit of {MAX_DEPTH}", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias inside its own anchor has no size yet, and no end.
        self._values += self._sizes.get(id(node), MAX_VALUES + 1) if isinstance(event, yaml.AliasEvent) else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise _problem(f"with its aliases spelt out, it passes the limit of {MAX_VALUES:,} values", event)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _problem(f"`{key.value}` is set twice", key)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _problem(text: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=where.start_mark)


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


def parse(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_file(path: Path) -> tuple[dict[str, Any], Origins]:
    # Text that is pasted from a web page has no-break spaces around its keys.
    text = re.sub(r"(?m)^[-\xa0 ]*(\w+:\xa0+)?", lambda it: it[0].replace("\xa0", " "), read_text(path, MAX_CHARACTERS))
    try:
        values = parse(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        opened = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}:{line}: this is not valid YAML: {error.problem}{opened}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping with at least `model`, `data` and `rewards`.")
    lines = _lines(yaml.compose(text, _Loader), (), set())
    origins = {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()}
    return values, origins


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
