"""What a step's updates, and a teacher in evaluation, say about a run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.batches import as_in_a_loss, sampled_logprobs
from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import FrozenModel
from treadle.protocols import Scorer
from treadle.records import Batch, Group, Scores, Turn, Update

Metrics = dict[str, float | None]
Seen = tuple[Sequence[Turn], Scores[NDArray[Any]]]


def progress(updates: Sequence[Update]) -> Metrics:
    return {
        "loss": statistics.fmean(update.loss for update in updates),
        "grad_norm": sum(update.grad_norm for update in updates) / len(updates),
        "lr": updates[0].lr,
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }


def stand_in(groups: Sequence[Group], policy: Scorer) -> Seen:
    """For a first update that has nothing to train, since every step measures the gap."""
    turns = [turn for episode in groups[0].episodes for turn in episode.turns if turn.ids]
    return turns, policy.score(turns)


def agreement(batches: Sequence[Batch], updates: Sequence[Update], stand_in: Seen | None, version: int) -> Metrics:
    """The trainer's view of the tokens under the weights that sampled them, against the engine's."""
    turns, scores = stand_in or (batches[0].turns, updates[0].scores)
    old = [(turns, scores.logprob), *((b.turns, b.columns["old"]) for b in batches if "old" in b.columns)]
    gaps = [
        np.abs(logprob - sampled_logprobs(turns))[np.array([v == version for t in turns for v in t.versions], bool)]
        for turns, logprob in old
        if all(turn.sampled for turn in turns)
    ]
    seen = [scores, *(update.scores for update in updates[1:])]
    metrics = {"entropy": _mean([it.entropy for it in seen]), "logprob_gap": _mean(gaps)}
    if rerouted := [it.rerouted for it in seen if it.rerouted is not None]:
        metrics["routing_disagreement"] = _mean(rerouted)
    return metrics


def means(
    measure: Callable[[Scores[Tensor], Mapping[str, Tensor]], Mapping[str, Tensor]],
    batches: Sequence[Batch],
    updates: Sequence[Update],
) -> Metrics:
    values = defaultdict(list)
    for batch, update in zip(batches, updates, strict=True):
        for name, part in measure(*as_in_a_loss(batch, update.scores)).items() if batch.turns else ():
            values[name].append(part.numpy())
    return {name: _mean(parts) for name, parts in values.items()}


def held_out_divergence(
    divergence: Divergence, sets: Mapping[str, Sequence[Group]], student: Scorer, teacher: FrozenModel
) -> dict[str, float]:
    """For each set, the mean over its tokens."""
    return {name: _divergence(divergence, groups, student, teacher) for name, groups in sets.items()}


def _divergence(divergence: Divergence, groups: Sequence[Group], student: Scorer, teacher: FrozenModel) -> float:
    episodes = [(group.prompt, episode) for group in groups for episode in group.episodes]
    batch = Batch(tuple(turn for _, episode in episodes for turn in episode.turns if turn.ids))
    batch = divergence.prepare(batch, teacher, teacher.reading(episodes))
    if not batch.turns:
        return math.nan
    return divergence(*as_in_a_loss(batch, student.score(batch.turns, batch.ask))).double().mean().item()


def _mean(parts: Sequence[NDArray[Any]]) -> float | None:
    return float(np.concatenate(parts).astype(np.float64).mean()) if sum(map(len, parts)) else None
