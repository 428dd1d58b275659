"""GRPO's step: advantages within each group, then one or more clipped updates."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.algorithms import advantages
from treadle.algorithms.losses import PolicyLoss, k3
from treadle.config.schema import AlgorithmConfig
from treadle.protocols import Learner, Scorer
from treadle.records import Batch, Episode, Group, Outcome, Scores, Turn, Update


class Grpo:
    def __init__(self, config: AlgorithmConfig, updates: int, reference: Scorer | None) -> None:
        self._config = config
        self._updates = updates
        self._reference = reference

    def step(self, groups: Sequence[Group], learner: Learner, step: int) -> Outcome:
        by_group = [advantages.grpo([episode.reward for episode in group.episodes]) for group in groups]
        judged = [
            pair
            for group, values in zip(groups, by_group, strict=True)
            for pair in zip(group.episodes, values, strict=True)
        ]
        ends = [len(judged) * part // self._updates for part in range(self._updates + 1)]
        batches = [self._batch(judged[start:end]) for start, end in itertools.pairwise(ends)]

        # The first update meets the old policy anyway. Only the later ones need a pass to remember it.
        before = [learner.score(batch.turns) for batch in batches[1:]]
        batches[1:] = [_with(batch, old=old.logprob) for batch, old in zip(batches[1:], before, strict=True)]
        turns = [turn for batch in batches for turn in batch.turns]
        if not turns:  # Nothing trains, but every step measures the gap.
            turns = [turn for episode in groups[0].episodes for turn in episode.turns]
            before = [learner.score(turns)]
        updates = [learner.update(batch, PolicyLoss(self._config), step) for batch in batches]
        metrics = _progress(updates) | _agreement(turns, [updates[0].scores, *before]) | self._drift(batches, updates)
        return Outcome(by_group, metrics)

    def _batch(self, judged: Sequence[tuple[Episode, float | None]]) -> Batch:
        scored = [(episode, advantage) for episode, advantage in judged if advantage is not None]
        # An episode that cannot change the gradient is not computed, but it still counts in the denominator.
        denominator = sum(episode.length for episode, _ in scored)
        live = [(episode, advantage) for episode, advantage in scored if advantage or self._reference]
        turns = tuple(turn for episode, _ in live for turn in episode.turns)
        advantage = np.repeat(np.array([a for _, a in live], np.float32), [episode.length for episode, _ in live])
        batch = Batch(turns, {"advantage": advantage, "weight": np.full_like(advantage, 1 / max(denominator, 1))})
        return _with(batch, reference=self._reference.score(turns).logprob) if self._reference else batch

    def _drift(self, batches: Sequence[Batch], updates: Sequence[Update]) -> dict[str, float]:
        """How far the policy has moved from the reference, and from the step's first update."""
        metrics = {}
        now = [update.scores.logprob for update in updates]
        if self._reference:
            reference = np.concatenate([batch.columns["reference"] for batch in batches])
            metrics["kl"] = _mean(k3(torch.from_numpy(np.concatenate(now)), torch.from_numpy(reference)).numpy())
        if self._updates > 1:
            old = np.concatenate([now[0], *(batch.columns["old"] for batch in batches[1:])])
            ratio = np.exp(np.concatenate(now).astype(np.float64) - old)
            advantage = np.concatenate([batch.columns["advantage"] for batch in batches])
            low, high = ratio < 1 - self._config.clip_low, ratio > 1 + self._config.clip_high
            metrics["clipped"] = _mean((low & (advantage < 0)) | (high & (advantage > 0)))
        return metrics


def _with(batch: Batch, **columns: NDArray[np.float32]) -> Batch:
    return replace(batch, columns={**batch.columns, **columns})


def _progress(updates: Sequence[Update]) -> dict[str, float]:
    return {
        "loss": _mean(np.array([update.loss for update in updates])),
        "grad_norm": _mean(np.array([update.grad_norm for update in updates])),
        "lr": updates[0].lr,
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }


def _agreement(turns: Sequence[Turn], old: Sequence[Scores[NDArray[np.float32]]]) -> dict[str, float]:
    """The trainer's view of the tokens under the weights that sampled them, against the engine's."""
    sampled = np.array([logprob for turn in turns for logprob in turn.logprobs])
    return {
        "entropy": _mean(np.concatenate([scores.entropy for scores in old])),
        "logprob_gap": _mean(np.abs(np.concatenate([scores.logprob for scores in old]) - sampled)),
    }


def _mean(values: NDArray[np.generic]) -> float:
    return float(values.astype(np.float64).mean()) if len(values) else 0.0
