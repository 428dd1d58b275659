"""Group-relative advantages. An episode without a reward is left out, and has no advantage."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.records import Episode, Group

Rewards = Sequence[float | None]


def estimate(name: str, groups: Sequence[Rewards]) -> list[list[float | None]]:
    centred = [_centred(rewards) for rewards in groups]
    if name == "reinforce_pp":
        divisors = [_std([value for values in centred for value in values]) or 1.0] * len(groups)
    else:
        divisors = [_DIVISORS[name](_present(values)) for values in centred]
    return [
        [None if value is None else value / divisor for value in values]
        for values, divisor in zip(centred, divisors, strict=True)
    ]


def _centred(rewards: Rewards) -> list[float | None]:
    scored = _present(rewards)
    # Seven rewards of 0.7 need not average to 0.7. A flat group is exactly 0, which is what lets the trainer skip it.
    if len(set(scored)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean = statistics.fmean(scored)
    return [None if reward is None else reward - mean for reward in rewards]


def _present(values: Rewards) -> list[float]:
    return [value for value in values if value is not None]


def _std(values: Rewards) -> float:
    present = _present(values)
    return statistics.stdev(present) if len(present) > 1 else 0.0


_DIVISORS = {
    "grpo": lambda values: _std(values) + 1e-4,
    "dr_grpo": lambda values: 1.0,
    "rloo": lambda values: 1 - 1 / max(len(values), 2),
}


def by_turn(
    groups: Sequence[Group], gamma: float, compare: Callable[[Sequence[Group]], Sequence[Rewards]]
) -> list[list[tuple[float, ...] | None]]:
    """For each episode, an advantage for each turn. The nth turns of a group are compared, by their returns."""
    stages = [_stages(group, gamma) for group in groups]
    compared = iter(compare([stage for own in stages for stage in own]))
    advantages = []
    for group, own in zip(groups, stages, strict=True):
        columns = zip(*itertools.islice(compared, len(own)), strict=True)
        advantages.append(
            [
                None if values[0] is None else tuple(float(it or 0) for it in values[: len(episode.turns)])
                for episode, values in zip(group.episodes, columns, strict=True)
            ]
        )
    return advantages


def _stages(group: Group, gamma: float) -> list[Group]:
    """The group at each turn: an episode's reward is its return from there on, or None if it has ended."""
    stages = itertools.zip_longest(*(_returns(episode, gamma) for episode in group.episodes))
    return [
        replace(group, episodes=tuple(replace(it, reward=at) for it, at in zip(group.episodes, stage, strict=True)))
        for stage in stages
    ]


def _returns(episode: Episode, gamma: float) -> Rewards:
    if episode.reward is None or not episode.turns:
        return [episode.reward]
    backwards = itertools.accumulate(reversed(episode.rewards_by_turn), lambda later, reward: reward + gamma * later)
    return [round(it, 12) for it in backwards][::-1]  # Or the order of a sum could tell equal returns apart.


def gae(
    rewards: NDArray[np.float64], values: NDArray[np.float32], ends: NDArray[np.int64], gamma: float, lam: float
) -> NDArray[np.float32]:
    """Generalised advantage estimation, over episodes that lie end to end. After each, the value is 0."""
    following = np.append(values[1:], 0.0)[: len(values)]
    following[ends - 1] = 0
    errors = (rewards + gamma * following - values).tolist()
    advantages: list[float] = []
    for start, end in itertools.pairwise([0, *ends]):
        backwards = itertools.accumulate(reversed(errors[start:end]), lambda later, error: error + gamma * lam * later)
        advantages += reversed(list(backwards))
    return np.array(advantages, np.float32)


def whitened(parts: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[np.float32]]:
    """By the mean and the standard deviation of them all."""
    whole = np.concatenate(parts, dtype=np.float64)
    if len(whole) < 2:
        return parts
    return [((part - whole.mean()) / np.sqrt(whole.var(ddof=1) + 1e-8)).astype(np.float32) for part in parts]
