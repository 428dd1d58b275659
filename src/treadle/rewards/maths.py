"""The built-in `math` and `cosine` rewards. This file finds the final answer, and math-verify judges it."""

import re
from collections.abc import Sequence
from math import cos, pi
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from treadle.chat.answers import last_box, untagged
from treadle.rewards.text import golds

# `####` also starts a Markdown heading, such as "Step 1" or "1. Add them", which is no answer.
_HASHES = r"(?<!#)####(?!#)(?![ *]*[A-Za-z]{3,}[ :]| *\d+\. .*\n\s*\S)"
_MARKED_LINE = re.compile(rf"({_HASHES}|^A:|\b[Aa]nswer\**:\**)\s*(\S.*)", re.MULTILINE)
_NUMBER_BEFORE_PROSE = re.compile(r"\$?-?[\d,.]*\d(?=\.?\s*(?!or\b)[A-Za-z]{2})")
_ALTERNATIVES = re.compile(r"\d[$,]*\s+or\s+(?:maybe\s+|perhaps\s+)?[$\\]*-?\d[\d.,]*\D*$")
_PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}")


def math(reply: str, answer: Any) -> float | None:
    """1 if the reply's final answer equals the gold one mathematically."""
    accepted = [_read_gold(gold) for gold in golds(answer)]
    given = _read_reply(untagged(reply)) if accepted else []
    return max((float(verify(gold, given)) for gold in accepted), default=None)


def cosine(
    reply: str,
    answer: Any,
    completion_ids: Sequence[int],
    max_tokens: int,
    correct: tuple[float, float] = (1.0, 0.5),
    wrong: tuple[float, float] = (-0.5, 0.0),
) -> float | None:
    """Favours short right answers and long wrong ones. Each pair is the score with no tokens and with `max_tokens`."""
    if (right := math(reply, answer)) is None:
        return None
    shortest, longest = correct if right else wrong
    return shortest + (longest - shortest) * (1 - cos(pi * min(len(completion_ids) / max_tokens, 1))) / 2


def _read_gold(gold: str) -> list[Any]:
    return _latex(last_box(gold) or gold.replace("$", ""))


def _read_reply(reply: str) -> list[Any]:
    """The last box, or else the last line marked as the answer, or else the last expression."""
    if (boxed := last_box(reply)) is not None:
        return _latex(boxed)
    marked = [found for found in _MARKED_LINE.findall(reply) if re.search(r"[\d\\]|^\S+\s*$", found[1])]
    mark, text = marked[-1] if marked else ("", reply)
    number = _NUMBER_BEFORE_PROSE.match(text) if mark == "####" else None
    text = (number[0] if number else text).strip()
    if _ALTERNATIVES.search(text[-200:]):  # A list of guesses would otherwise be judged by its last.
        return []
    bare = "\n" not in text and "$" not in text and "=" not in text and not _PROSE.search(text)
    return (_latex(text.rstrip(".").strip("*")) if bare else parse(text)) or []


def _latex(expression: str) -> list[Any]:
    return parse(f"\\boxed{{{expression}}}", [LatexExtractionConfig(boxed_match_priority=0)])
