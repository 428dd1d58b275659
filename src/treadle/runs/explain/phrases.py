"""The phrases that rose with the reward: what a model has learned to say, for good or ill."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.runs.logs import Line

SHOWN = 5
LEAST_RISE = 0.25  # In the share of episodes that have it.
_WORDS, _LONGEST = 2000, 4  # Of an episode, and of a phrase.
_WORD = re.compile(r"</?\w+>|\\?\w+|[^\w\s]")


def risen_phrases(early: Sequence[Line], late: Sequence[Line]) -> list[dict[str, Any]]:
    """Episodes with such a phrase earn more than those without. Of phrases that overlap, one is kept."""
    if min(len(early), len(late)) < 8:
        return []
    said = [_phrases(line["completion"]) for line in (*early, *late)]
    before, after = (Counter(it for own in part for it in own) for part in (said[: len(early)], said[len(early) :]))
    rises = {it: count / len(late) - before[it] / len(early) for it, count in after.items()}
    rewards, found = [line["reward"] for line in (*early, *late)], list[dict[str, Any]]()
    taken: set[str] = set()
    for phrase in sorted((it for it in rises if rises[it] >= LEAST_RISE), key=lambda it: (-rises[it], -len(it), it)):
        if len(found) == SHOWN or taken & set(phrase):
            continue
        has, lacks = ([it for it, own in zip(rewards, said, strict=True) if (phrase in own) == want] for want in (1, 0))
        if statistics.fmean(has) > statistics.fmean(lacks):
            taken |= set(phrase)
            shares = {"before": before[phrase] / len(early), "after": after[phrase] / len(late)}
            means = {"reward_with": statistics.fmean(has), "reward_without": statistics.fmean(lacks)}
            found.append({"phrase": " ".join(phrase), **shares, **means})
    return found


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = _WORD.findall(text.casefold())
    words = words if len(words) <= _WORDS else [*words[: _WORDS // 2], *words[-_WORDS // 2 :]]
    return {tuple(words[at : at + size]) for size in range(1, _LONGEST + 1) for at in range(len(words) - size + 1)}
