"""Algorithms that learn from the rows' own replies, and sample nothing: their base, and supervised fine-tuning."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import FrozenModel, Models
from treadle.algorithms.reporting import ReportingLoss, averaged
from treadle.algorithms.updates import Metrics, ScoredEpisode, as_in_a_loss, batch_of, progress, source_means
from treadle.protocols import Scorer
from treadle.records import Batch, Group, HeadOutputs, Outcome, Scores

UNTEMPERED = HeadOutputs(temperature=1.0)
Reported = tuple[Tensor, Mapping[str, Tensor]]  # A loss for each token, and metrics.


class Offline(BaseAlgorithm):
    """An evaluation measures the loss that training does and, with rewards, also samples."""

    config_defaults: ClassVar[Mapping[str, Any]] = {"algorithm.on_policy": 0, "batch.samples": 1}
    measures_held_out = True

    def roles(self) -> Collection[str]:
        config = self.config
        graded = any(task.rewards and config.data.of_source(name).eval_sets for name, task in config.tasks.items())
        return ["train", "rollout"] if graded else ["train"]

    @abstractmethod
    def batch(self, groups: Sequence[Group], frozen: Mapping[str, FrozenModel]) -> Batch: ...

    @abstractmethod
    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor | Reported: ...

    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        parts = min(self.config.batch.updates, len(groups))
        ends = [len(groups) * part // parts for part in range(parts + 1)]
        batches = [self.batch(groups[start:end], models.frozen) for start, end in itertools.pairwise(ends)]
        updates = [models.learner.update(batch, self.loss, step) for batch in batches]
        metrics = progress(updates) | source_means(self._losses, batches, updates, weighted=True)
        return Outcome([[0.0] * len(group.episodes) for group in groups], metrics)

    def _losses(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": ReportingLoss(self.loss)(scores, columns)}

    def held_out_metrics(self, groups: Sequence[Group], policy: Scorer, frozen: Mapping[str, FrozenModel]) -> Metrics:
        batch = self.batch([replace(group, episodes=group.prompt.episodes) for group in groups], frozen)
        scores, columns = as_in_a_loss(batch, policy.score(batch.turns, batch.ask))
        loss = ReportingLoss(self.loss)
        value = (loss(scores, columns).double() * columns["weight"]).sum().item()
        return {"loss": value} | averaged([loss.totals()()])


class Sft(Offline):
    config_defaults: ClassVar[Mapping[str, Any]] = {**Offline.config_defaults, "data.layout": "chats"}

    def batch(self, groups: Sequence[Group], frozen: Mapping[str, FrozenModel]) -> Batch:
        episodes = [ScoredEpisode(group.prompt, episode, 0.0) for group in groups for episode in group.episodes]
        batch = batch_of(episodes, episodes, self.config.algorithm.average, self.config.sampling.max_tokens)
        return replace(batch, ask=UNTEMPERED)

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor | Reported:
        return -scores.logprob, {"entropy": scores.entropy}
