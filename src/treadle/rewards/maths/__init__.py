"""The built-in `math` and `cosine` rewards: find the final answer, tidy its spelling, and compare its value."""

import logging
import os
import re
from collections.abc import Sequence
from math import cos, pi
from typing import Any

from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from treadle.chat.answers import last_box, untagged
from treadle.chat.messages import text_of
from treadle.records import Message
from treadle.rewards.maths.answers import matches
from treadle.rewards.maths.finding import final_answer
from treadle.rewards.maths.spelling import plain, tidy
from treadle.rewards.text import golds

log = logging.getLogger(__name__)

MAX_LENGTH = 1000  # A longer answer is only compared as text.
SECONDS = 5 if os.name == "posix" else None  # It needs SIGALRM. Elsewhere the reward's own `timeout` is the only one.
_ARITHMETIC = re.compile(r"[\d)](?:[-+*/^x]|\\(?:times|cdot|div))[-({\d]")


def math(reply: str, answer: Any, messages: Sequence[Message] = ()) -> float | None:
    """1 if the reply's final answer equals the gold one mathematically."""
    accepted = [tidy(last_box(gold) or gold) for gold in golds(answer)]
    if not accepted:
        return None
    try:
        return float(timeout(SECONDS)(_is_right)(untagged(reply), accepted, messages))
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
    messages: Sequence[Message] = (),
) -> float | None:
    """Favours short right answers and long wrong ones. Each pair is the score with no tokens and with `max_tokens`."""
    if (right := math(reply, answer, messages)) is None:
        return None
    shortest, longest = correct if right else wrong
    return shortest + (longest - shortest) * (1 - cos(pi * min(len(completion_ids) / max_tokens, 1))) / 2


def _is_right(reply: str, accepted: Sequence[str], messages: Sequence[Message]) -> bool:
    statement, expressions = final_answer(reply)
    longest = MAX_LENGTH + 2 * max(map(len, accepted))
    spellings = {plain(tidy(text)) for text in {reply, statement, *expressions} if len(text) <= longest} - {""}
    if any(plain(gold) in spellings for gold in accepted):
        return True
    given = [tidy(expression) for expression in expressions if len(expression) <= MAX_LENGTH]
    return any(matches(gold, it) and not _repeats_the_sum(gold, it, messages) for gold in accepted for it in given)


def _repeats_the_sum(gold: str, expression: str, messages: Sequence[Message]) -> bool:
    """To `What is 7 * 6?`, the reply `7 * 6` has the right value, and is no answer."""
    if not (re.fullmatch(r"-?\d+", gold) and _ARITHMETIC.search(said := plain(expression))):
        return False
    return any(said in plain(tidy(text_of(it["content"]))) for it in messages if it["role"] == "user")
