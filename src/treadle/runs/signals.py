"""What a step records so that it can be explained later. It is of all the episodes, whatever `log.samples` keeps."""

import math
import statistics
from collections.abc import Hashable, Sequence
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.records import Episode, Group, Outcome
from treadle.runs.metrics import transcripts

INFLUENTIAL = 3  # Episodes a step.
_RUN = 4  # Tokens.
_KEPT = ("group", "sample", "source", "answer", "reward", "rewards", "prompt", "completion", "finish_reason")


def repetition(tokens: Sequence[Hashable]) -> float:
    """The share of its runs of four that have come before."""
    runs = list(zip(*(tokens[start:] for start in range(_RUN)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def reward_spread(by_group: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """`reward_error` is the standard error of the mean. A group's episodes share a prompt, so it counts as one."""
    rewards = [reward for group in by_group for reward in group]
    means = [statistics.fmean(group) for group in by_group if group]
    draws = means if len(means) > 1 else rewards
    error = statistics.stdev(draws) / math.sqrt(len(draws)) if len(draws) > 1 else None
    return {"reward_min": min(rewards, default=None), "reward_max": max(rewards, default=None), "reward_error": error}


def describe_signals(groups: Sequence[Group]) -> dict[str, float | None]:
    turns = [turn for group in groups for episode in group.episodes for turn in episode.turns if turn.sampled]
    rewards = [[it.reward for it in group.episodes if it.reward is not None] for group in groups]
    finite = [[float(reward) for reward in group if math.isfinite(reward)] for group in rewards]
    repeated = {"repetition": statistics.fmean(repetition(turn.ids) for turn in turns)} if turns else {}
    return (reward_spread(finite) if any(finite) else {}) | repeated


def influential(groups: Sequence[Group], outcome: Outcome, codec: ChatTokenizer) -> list[dict[str, Any]]:
    """The episodes that pulled hardest, each with its `influence`: its share of the pull of them all."""
    pulls = []
    for at, (group, advantages) in enumerate(zip(groups, outcome.advantages, strict=False)):
        by_turn = outcome.turn_advantages[at] if at < len(outcome.turn_advantages) else ()
        for sample, (episode, advantage) in enumerate(zip(group.episodes, advantages, strict=False)):
            own = (by_turn and by_turn[sample]) or [advantage or 0] * len(episode.turns)
            if (pull := _pull(episode, own)) > 0:
                pulls.append((pull, group, sample, advantage))
    total, lines = sum(pull for pull, *_ in pulls), []
    for pull, group, sample, advantage in sorted(pulls, key=lambda it: -it[0])[:INFLUENTIAL]:
        (line,) = transcripts([Group(group.draw, group.prompt, (group.episodes[sample],))], codec)
        kept = {key: line[key] for key in _KEPT if key in line}
        lines.append(kept | {"sample": sample, "advantage": advantage, "influence": pull / total})
    return lines


def _pull(episode: Episode, advantages: Sequence[float]) -> float:
    """The policy gradient on a sampled token's logit is its advantage times one less its probability."""
    turns = zip(episode.turns, advantages, strict=False)
    return sum(abs(advantage) * sum(-math.expm1(it) for it in turn.logprobs) for turn, advantage in turns)
