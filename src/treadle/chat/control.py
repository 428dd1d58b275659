"""Keeps text that spells a control token from becoming one.

Such a spelling gets a mark inside it. No template or parser then takes it for the token, and the text on each side of
the mark is tokenised apart.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

MARK = "\udfff"  # Half of a surrogate pair, which no valid text holds.
_WORD_EDGE = re.compile(r"(?<=[\W_])(?=[^\W_])")


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._marked = {token: _with_mark(token) for token in tokens if len(token) > 1}
        self._pattern = re.compile(_any_of(sorted(self._marked)) if self._marked else "(?!)")

    def find(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def marked(self, value: Any) -> Any:
        """Text, or any JSON, with a mark in each spelling."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(inner) for inner in value]
        found = int(isinstance(value, str))
        while found:  # One token may hold or overlap another.
            value, found = self._pattern.subn(lambda match: self._marked[match[0]], value)
        return value


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def _with_mark(token: str) -> str:
    """It goes before the first letter, where a tokenizer would split the text anyway."""
    edge = _WORD_EDGE.search(token)
    at = edge.start() if edge else 1
    return token[:at] + MARK + token[at:]


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie. A tokenizer can have thousands of tokens that all start alike."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group]) if first else ""
        for first, group in itertools.groupby(words, lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
