"""Python's `re`: a repeat that is right in every version, and texts that match a pattern, from its private parser."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_CHARACTERS = "a 1A.\n-é"  # The first of these that a class has stands for it.
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_LONGEST = 1000


def possessive(body: str, times: str = "*") -> str:
    """`(?:body)*+`. Early builds of Python 3.11 keep part of the round that failed, unless a last branch undoes it."""
    return f"(?:{body}|(?!)){times}+"


def matching_texts(pattern: str, slot: str) -> list[str]:
    """With `slot` in the place of each group or wildcard in turn, from the last, and then with none. Lookarounds are
    passed over, so a text may fail to match. There are none for what is no regular expression."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parts = _parts(_parser.parse(pattern))
    except (re.error, RecursionError, OverflowError):
        return []
    places = sorted((at for at, (_, rank) in enumerate(parts) if rank), key=lambda at: (-parts[at][1], -at))
    return ["".join(slot if at == place else text for at, (text, _) in enumerate(parts)) for place in [*places, None]]


def _parts(tree: Any) -> list[tuple[str, int]]:
    """Texts, each with how well it would do as a slot: 2 for a group, and 1 for a wildcard."""
    parts = []
    for operation, value in tree:
        name = str(operation)
        if name == "LITERAL":
            parts.append((chr(value), 0))
        elif name in ("ANY", "NOT_LITERAL"):
            parts.append(("b" if value == ord("a") else "a", 0))
        elif name == "IN":
            parts.append((_member(value), 0))
        elif name == "BRANCH":
            parts += _parts(value[1][0])
        elif name == "SUBPATTERN":
            inner = _parts(value[3])
            parts += [(_joined(inner), 2)] if value[0] else inner
        elif name.endswith("_REPEAT"):
            least, most, body = value
            inner = _parts(body)
            text = _joined(inner)
            wild = most > 1 and len(inner) == 1 and bool(text.strip())
            parts += inner if least == most == 1 else [((text * min(least or wild, _LONGEST))[:_LONGEST], int(wild))]
    return parts


def _joined(parts: list[tuple[str, int]]) -> str:
    return "".join(text for text, _ in parts)


def _member(items: Any) -> str:
    def holds(name: str, value: Any, character: str) -> bool:
        if name == "CATEGORY":
            found = re.match(_CATEGORIES.get(str(value).rpartition("_")[2], "$^"), character)
            return bool(found) != ("_NOT_" in str(value))
        return value[0] <= ord(character) <= value[1] if name == "RANGE" else value == ord(character)

    items = [(str(name), value) for name, value in items]
    own = [chr(value if name == "LITERAL" else value[0]) for name, value in items if name in ("LITERAL", "RANGE")]
    negated = items[0][0] == "NEGATE"
    return next((it for it in (*_CHARACTERS, *own) if any(holds(a, b, it) for a, b in items) != negated), "")
