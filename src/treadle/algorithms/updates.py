"""From episodes to optimizer updates and their metrics, for any algorithm that has a loss for each token."""

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import FrozenModel
from treadle.algorithms.packing import as_array
from treadle.algorithms.reporting import averaged
from treadle.protocols import Learner, Loss, Scorer
from treadle.records import Batch, Episode, Group, HeadOutputs, Prompt, Scores, Turn, Update, source_of


class ScoredEpisode(NamedTuple):
    prompt: Prompt
    episode: Episode
    advantage: float | tuple[float, ...]  # One for all its turns, or one for each.

    @property
    def by_turn(self) -> tuple[float, ...]:
        return self.advantage if isinstance(self.advantage, tuple) else (self.advantage,) * len(self.episode.turns)


def split(
    groups: Sequence[Group], advantages: Sequence[Sequence[float | tuple[float, ...] | None]], parts: int
) -> list[list[ScoredEpisode]]:
    """Runs of episodes of equal size, each less those that have no advantage."""
    episodes = [
        None if it is None else ScoredEpisode(group.prompt, episode, it if isinstance(it, tuple) else float(it))
        for group, values in zip(groups, advantages, strict=True)
        for episode, it in zip(group.episodes, values, strict=True)
    ]
    ends = [len(episodes) * part // parts for part in range(parts + 1)]
    return [[scored for scored in episodes[start:end] if scored] for start, end in itertools.pairwise(ends)]


def batch_of(live: Sequence[ScoredEpisode], counted: Sequence[ScoredEpisode], average: str, max_tokens: int) -> Batch:
    """Only the `live` episodes are computed, but all that are `counted` are in the denominator."""
    lengths = np.array([scored.episode.length for scored in live], np.int64)
    denominators = {
        "token": np.full(len(live), sum(scored.episode.length for scored in counted)),
        "sequence": len(counted) * lengths,
        "constant": np.full(len(live), len(counted) * max_tokens),
    }
    turns = tuple(turn for scored in live for turn in scored.episode.turns if turn.ids)
    advantages = np.array([value for scored in live for value in scored.by_turn], np.float32)
    sizes = np.array([len(turn.ids) for scored in live for turn in scored.episode.turns], np.int64)
    columns = {
        "weight": np.repeat((1 / denominators[average].clip(min=1)).astype(np.float32), lengths),
        "advantage": np.repeat(advantages, sizes),
        "turn": np.repeat(np.arange(len(turns)), [len(turn.ids) for turn in turns]),
    }
    sources = tuple(source_of(scored.prompt) for scored in live for turn in scored.episode.turns if turn.ids)
    batch = Batch(turns, columns, sources=sources)
    return adding(batch, sampled=sampled_logprobs(turns)) if all(turn.sampled for turn in turns) else batch


def adding(batch: Batch, **columns: NDArray[Any]) -> Batch:
    return replace(batch, columns={**batch.columns, **columns})


def sampled_logprobs(turns: Sequence[Turn]) -> NDArray[np.float32]:
    return np.concatenate([np.zeros(0, np.float32), *(as_array(turn.logprobs, np.float32) for turn in turns)])


def as_in_a_loss(batch: Batch, scores: Scores[NDArray[Any]]) -> tuple[Scores[Tensor], dict[str, Tensor]]:
    """So that a metric can use the same functions that the loss did."""
    tensors: dict[str, Any] = {name: _shared(values) for name, values in scores.columns().items()}
    return Scores(**tensors), _completed({k: _shared(v) for k, v in batch.columns.items()}, tensors["logprob"])


def _shared(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def _completed(columns: Mapping[str, Tensor], logprob: Tensor) -> dict[str, Tensor]:
    """With `old`. A token whose source has no teacher gets that as the teacher's too, which teaches nothing."""
    columns = {"old": logprob, **columns}
    if "teacher" in columns:
        columns["teacher"] = torch.where(columns["teacher"].isnan(), columns["old"], columns["teacher"])
    return columns


Metrics = dict[str, float | None]
Measure = Callable[[Scores[Tensor], Mapping[str, Tensor]], Mapping[str, Tensor]]  # Values whose means are metrics.
Seen = tuple[Sequence[Turn], Scores[NDArray[Any]]]


def progress(updates: Sequence[Update]) -> Metrics:
    return {
        "loss": statistics.fmean(update.loss for update in updates),
        "grad_norm": sum(update.grad_norm for update in updates) / len(updates),
        "lr": updates[0].lr,
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    } | averaged(update.reported for update in updates)


def stand_in(groups: Sequence[Group], policy: Scorer) -> Seen:
    """For a first update that has nothing to train, since every step measures the gap."""
    turns = [turn for episode in groups[0].episodes for turn in episode.turns if turn.ids]
    return turns, policy.score(turns)


def agreement(batches: Sequence[Batch], updates: Sequence[Update], stand_in: Seen | None, version: int) -> Metrics:
    """The trainer's view of the tokens under the weights that sampled them, against the engine's."""
    first, scores = (Batch(tuple(stand_in[0])), stand_in[1]) if stand_in else (batches[0], updates[0].scores)
    old = [(first, scores.logprob), *((batch, batch.columns["old"]) for batch in batches if "old" in batch.columns)]
    gaps = [_gaps(batch, logprob, version) for batch, logprob in old if all(turn.sampled for turn in batch.turns)]
    seen = [scores, *(update.scores for update in updates[1:])]
    metrics = {"entropy": _mean([it.entropy for it in seen]), "logprob_gap": _mean(gaps)}
    if rerouted := [it.rerouted for it in seen if it.rerouted is not None]:
        metrics["routing_disagreement"] = _mean(rerouted)
    return metrics


def _gaps(batch: Batch, logprob: NDArray[Any], version: int) -> NDArray[Any]:
    """At the tokens that this version of the weights sampled."""
    sampled = batch.columns["sampled"] if "sampled" in batch.columns else sampled_logprobs(batch.turns)
    gaps = np.abs(logprob - sampled)
    if all(turn.versions.count(version) == len(turn.ids) for turn in batch.turns):
        return gaps
    return gaps[np.concatenate([as_array(turn.versions, np.int64) for turn in batch.turns]) == version]


def means(measure: Measure, batches: Sequence[Batch], updates: Sequence[Update]) -> Metrics:
    values = defaultdict(list)
    for batch, update in zip(batches, updates, strict=True):
        for name, part in measure(*as_in_a_loss(batch, update.scores)).items() if batch.turns else ():
            values[name].append(part.numpy())
    return {name: _mean(parts) for name, parts in values.items()} | source_means(measure, batches, updates)


def source_means(
    measure: Measure, batches: Sequence[Batch], updates: Sequence[Update], weighted: bool = False
) -> Metrics:
    """Over the tokens of each source of a mixture. If `weighted`, they count as they do in the loss."""
    totals = []
    for batch, update in zip(batches, updates, strict=True):
        if not any(batch.sources):
            continue
        sources = np.repeat(batch.sources, [len(turn.ids) for turn in batch.turns])
        weights = batch.columns["weight"].astype(np.float64) if weighted else np.ones(len(sources))
        for name, values in measure(*as_in_a_loss(batch, update.scores)).items():
            for source in filter(None, dict.fromkeys(batch.sources)):
                own = weights * (sources == source)
                totals.append({f"sources/{source}/{name}": (float(own @ values.double().numpy()), float(own.sum()))})
    return averaged(totals)


def held_out_divergence(
    divergence: Divergence, groups: Sequence[Group], student: Scorer, teacher: FrozenModel
) -> float:
    """The mean over their tokens."""
    episodes = [(group.prompt, episode) for group in groups for episode in group.episodes]
    batch = Batch(tuple(turn for _, episode in episodes for turn in episode.turns if turn.ids))
    batch = divergence.prepare(batch, teacher, teacher.reading(episodes))
    if not batch.turns:
        return math.nan
    return divergence(*as_in_a_loss(batch, student.score(batch.turns, batch.ask))).double().mean().item()


def _mean(parts: Sequence[NDArray[Any]]) -> float | None:
    return float(np.concatenate(parts).astype(np.float64).mean()) if sum(map(len, parts)) else None


def run_updates(
    batches: Sequence[Batch],
    loss: Loss,
    measure: Measure | None,
    groups: Sequence[Group],
    learner: Learner,
    step: int,
    *,
    needs_old: bool,
    records_routing: bool,
) -> Metrics:
    """One update for each batch. The loss gets the column `old`, which is exact in later batches if it `needs_old`."""
    first, *later = batches
    if needs_old or records_routing:  # The first update meets the old policy anyway.
        batches = [first, *(_with_old(batch, learner, records_routing) for batch in later)]
    seen = None if first.turns else stand_in(groups, learner)
    updates = [learner.update(batch, functools.partial(_given_old, loss), step) for batch in batches]
    values = progress(updates) | agreement(batches, updates, seen, step - 1)
    return values | means(measure, batches, updates) if measure else values


def _with_old(batch: Batch, learner: Learner, records_routing: bool) -> Batch:
    if "old" in batch.columns and not records_routing:
        return batch
    old = learner.score(batch.turns, HeadOutputs(experts=records_routing))
    if records_routing:
        turns = (replace(turn, experts=chosen) for turn, chosen in zip(batch.turns, old.experts, strict=True))
        batch = replace(batch, turns=tuple(turns))
    return adding(batch, old=old.logprob)


def _given_old(loss: Loss, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Any:
    return loss(scores, _completed(columns, scores.logprob.detach()))
