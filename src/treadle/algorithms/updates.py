"""The optimizer updates of one step, for any algorithm that has a loss for each token."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from treadle.algorithms import metrics
from treadle.algorithms.batches import adding
from treadle.protocols import Learner, Loss
from treadle.records import Batch, Group, HeadOutputs, Scores

Measure = Callable[[Scores[Tensor], Mapping[str, Tensor]], Mapping[str, Tensor]]  # Values whose means are metrics.


def run_updates(
    batches: Sequence[Batch],
    loss: Loss,
    measure: Measure,
    groups: Sequence[Group],
    learner: Learner,
    step: int,
    *,
    needs_old: bool,
    records_routing: bool,
) -> metrics.Metrics:
    """One update for each batch. The loss gets the column `old`, which is exact in later batches if it `needs_old`."""
    first, *later = batches
    if needs_old or records_routing:  # The first update meets the old policy anyway.
        batches = [first, *(_with_old(batch, learner, records_routing) for batch in later)]
    stand_in = None if first.turns else metrics.stand_in(groups, learner)
    updates = [learner.update(batch, functools.partial(_given_old, loss), step) for batch in batches]
    values = metrics.progress(updates) | metrics.agreement(batches, updates, stand_in, step - 1)
    return values | metrics.means(measure, batches, updates)


def _with_old(batch: Batch, learner: Learner, records_routing: bool) -> Batch:
    old = learner.score(batch.turns, HeadOutputs(experts=records_routing))
    if records_routing:
        turns = (replace(turn, experts=chosen) for turn, chosen in zip(batch.turns, old.experts, strict=True))
        batch = replace(batch, turns=tuple(turns))
    return adding(batch, old=old.logprob)


def _given_old(loss: Loss, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
    return loss(scores, {"old": scores.logprob.detach(), **columns})
