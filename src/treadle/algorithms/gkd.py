"""Generalised knowledge distillation: move the student's whole distribution at each token towards the teacher's."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from treadle.algorithms.batches import ScoredEpisode
from treadle.algorithms.divergence import Divergence
from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.models import Models
from treadle.records import Batch, Group, Scores


class Gkd(Algorithm):
    remembers_old = False

    @property
    def divergence(self) -> Divergence:
        return Divergence(self.config.algorithm.beta, self.config.algorithm.renormalize)

    def advantages(self, groups: Sequence[Group]) -> Sequence[Sequence[float | None]]:
        """Every episode trains. Rewards are only reported."""
        return [[0.0] * len(group.episodes) for group in groups]

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        loss = self.divergence(scores, columns)
        return loss if "sampled" in columns else loss - self.config.algorithm.sft_weight * scores.logprob

    def _taught(self, batch: Batch, episodes: Sequence[ScoredEpisode], models: Models) -> Batch:
        assert models.teacher is not None
        return self.divergence.prepare(batch, models.teacher, models.teacher.reading(j[:2] for j in episodes))

    def _measure(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"divergence": self.divergence(scores, columns)}
