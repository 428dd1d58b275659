"""Generalised knowledge distillation: move the student's whole distribution at each token towards the teacher's."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import FrozenModel, Models
from treadle.algorithms.updates import ScoredEpisode, batch_of, run_updates, split
from treadle.records import Batch, Group, Outcome, Scores


class Gkd(BaseAlgorithm):
    def roles(self) -> Collection[str]:
        return [*super().roles(), "teacher"]

    @property
    def divergence(self) -> Divergence:
        return Divergence(self.config.algorithm.beta, self.config.algorithm.renormalize)

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        loss = self.divergence(scores, columns)
        return loss if "sampled" in columns else loss - self.config.algorithm.sft_weight * scores.logprob

    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        """Every episode trains. Rewards are only reported."""
        advantages = [[0.0] * len(group.episodes) for group in groups]
        parts = split(groups, advantages, self.config.batch.updates)
        metrics = run_updates(
            [self._batch(part, models.frozen["teacher"]) for part in parts],
            self.loss,
            lambda scores, columns: {"divergence": self.divergence(scores, columns)},
            groups,
            models.learner,
            step,
            needs_old=False,
            records_routing=self.config.algorithm.router_replay == "r2",
        )
        return Outcome(advantages, metrics)

    def _batch(self, episodes: Sequence[ScoredEpisode], teacher: FrozenModel) -> Batch:
        options = self.config.algorithm
        if options.overlong_filter:
            episodes = [scored for scored in episodes if not scored.episode.truncated]
        batch = batch_of(episodes, episodes, options.average, self.config.sampling.max_tokens)
        read = teacher.reading((scored.prompt, scored.episode) for scored in episodes)
        return self.divergence.prepare(batch, teacher, read)
