"""The built-in `math` and `cosine` rewards: find the final answer, tidy its spelling, and compare its value."""

import logging
import os
from collections.abc import Sequence
from math import cos, pi
from typing import Any

from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from treadle.chat.answers import last_box, untagged
from treadle.rewards.maths.answers import matches
from treadle.rewards.maths.finding import final_answer
from treadle.rewards.maths.spelling import plain, tidy
from treadle.rewards.text import golds

log = logging.getLogger(__name__)

MAX_LENGTH = 1000  # A longer answer is only compared as text.
SECONDS = 5 if os.name == "posix" else None  # It needs SIGALRM. Elsewhere the reward's own `timeout` is the only one.


def math(reply: str, answer: Any) -> float | None:
    """1 if the reply's final answer equals the gold one mathematically."""
    accepted = [tidy(last_box(gold) or gold) for gold in golds(answer)]
    if not accepted:
        return None
    try:
        return float(timeout(SECONDS)(_is_right)(untagged(reply), accepted))
    except TimeoutException:
        log.warning(f"The reward `math` gave 0 to an answer that it could not work out in {SECONDS} seconds.")
        return 0.0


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


def _is_right(reply: str, accepted: Sequence[str]) -> bool:
    statement, expressions = final_answer(reply)
    longest = MAX_LENGTH + 2 * max(map(len, accepted))
    spellings = {plain(tidy(text)) for text in {reply, statement, *expressions} if len(text) <= longest} - {""}
    if any(plain(gold) in spellings for gold in accepted):
        return True
    given = [tidy(expression) for expression in expressions if len(expression) <= MAX_LENGTH]
    return any(matches(gold, expression) for gold in accepted for expression in given)
