"""YAML as people expect it, within limits."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from treadle.errors import InputError
from treadle.system.files import MAX_DEPTH, read_text

Key = tuple[str, ...]
Origins = dict[Key, str]  # Where each key was set.

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 20_000  # With every alias spelt out.
# ruamel.yaml lets the others through from escapes, tags and directives, such as `!!bool x`.
UNREADABLE = (YAMLError, ValueError, RecursionError, OverflowError, LookupError, TypeError, AssertionError)
# YAML 1.2 would read `no` and `off` as text, a model called `007` as 7, and a folder called `2026-01-02` as a date.
_SCALARS = {
    "bool": r"[Yy]es|YES|[Nn]o|NO|[Tt]rue|TRUE|[Ff]alse|FALSE|[Oo]n|ON|[Oo]ff|OFF",
    "int": r"[-+]?(0|[1-9][\d_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf|\.nan)",
    "str": r"[-+.\d].*",
}


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            for name, form in _SCALARS.items():
                if re.fullmatch(form, value):
                    return Tag(suffix=f"tag:yaml.org,2002:{name}")
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def refuse_binary(self, node: ScalarNode) -> None:
        raise ValueError(f"line {node.start_mark.line + 1} has binary data, which no key takes.")


_Constructor.add_constructor("tag:yaml.org,2002:binary", _Constructor.refuse_binary)


def parse(text: str) -> tuple[Any, dict[Key, int]]:
    """The values, and the line of each key."""
    reader = YAML(typ="safe", pure=True)
    reader.Resolver, reader.Constructor, reader.max_depth = _Resolver, _Constructor, MAX_DEPTH
    root = reader.compose(text)
    lines = dict(_lines(root)) if root else {}
    return root and reader.constructor.construct_document(root), lines


def _lines(root: Any) -> Iterator[tuple[Key, int]]:
    waiting: deque[tuple[Key, Any]] = deque([((), root)])
    count = characters = 0
    while waiting:
        above, node = waiting.popleft()
        for index, item in enumerate([] if isinstance(node, ScalarNode) else node.value):
            name, marked, child = (item[0].value, *item) if isinstance(item, tuple) else (index, item, item)
            if not isinstance(name, str | int):
                raise ValueError(f"the key on line {marked.start_mark.line + 1} is a list or a mapping.")
            count += 1
            characters += len(str(name)) + (len(child.value) if isinstance(child, ScalarNode) else 0)
            if count > MAX_VALUES or len(above) > MAX_DEPTH:
                raise ValueError(f"with its aliases spelt out, it passes the limit of {MAX_VALUES:,} values.")
            if characters > 2 * MAX_CHARACTERS:
                raise ValueError(f"with its aliases spelt out, it is longer than {2 * MAX_CHARACTERS:,} characters.")
            waiting.append(((*above, str(name)), child))
            yield (*above, str(name)), marked.start_mark.line + 1


def read_file(path: Path) -> tuple[dict[str, Any], Origins]:
    text = read_text(path, MAX_CHARACTERS)
    # Text that is pasted from a web page has no-break spaces around its keys.
    text = re.sub(r"(?m)^[-\xa0 ]*(\w+:\xa0+)?", lambda found: found[0].replace("\xa0", " "), text)
    try:
        values, lines = parse(text)
    except MaxDepthExceededError:
        raise InputError(f"{path}: this is nested more deeply than the limit of {MAX_DEPTH}.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        opened = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        hint = " Indent with spaces." if "\t" in "".join(text.split("\n")[line - 1 : line]) else ""
        raise InputError(f"{path}:{line}: this is not valid YAML: {error.problem}{opened}.{hint}") from None
    except UNREADABLE as error:
        raise InputError(f"{path}: this is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping with at least `model`, `data` and `rewards`.")
    return values, {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()}
