"""The step of GRPO and its family. Every other algorithm is a subclass that replaces some of it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from treadle.algorithms import advantages, losses, metrics
from treadle.algorithms.batches import ScoredEpisode, adding, batch_of, split
from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import Models
from treadle.config import Config
from treadle.protocols import Loss
from treadle.records import Batch, Group, HeadOutputs, Outcome, Scores


class Algorithm:
    """GRPO, as `config.algorithm` sets it. Override `advantages`, `loss` or the whole `step` to make your own."""

    remembers_old = True  # Whether `loss` reads the column `old`.

    def __init__(self, config: Config) -> None:
        self.config = config

    def advantages(self, groups: Sequence[Group]) -> Sequence[Sequence[float | None]]:
        """A value for each episode of each group. None leaves the episode out."""
        if not self.config.rewarded:
            return [[0.0] * len(group.episodes) for group in groups]
        rewards = [[episode.reward for episode in group.episodes] for group in groups]
        return advantages.estimate(self.config.algorithm.advantage, rewards)

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        """The loss of each token of a micro-batch. It runs on the trainer, on a copy of this object."""
        options, old, turn = self.config.algorithm, columns["old"], columns["turn"]
        advantage = columns["advantage"]
        if "teacher" in columns:
            advantage = advantage + options.teacher_weight * (columns["teacher"] - old)
        loss = losses.surrogate(losses.ratio(scores.logprob, old, turn, options), scores.logprob, advantage, options)
        if self.config.correction != "none" and "sampled" in columns:
            loss = loss * losses.correction(old, columns["sampled"], turn, self.config.correction, options)
        if options.kl:
            loss = loss + options.kl * losses.kl(scores.logprob, columns["reference"], options.kl_estimator)
        return loss - options.entropy_bonus * scores.entropy if options.entropy_bonus else loss

    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        """Learn from one step's scored groups."""
        by_group = self.advantages(groups)
        first, *later = [self._batch(part, models) for part in split(groups, by_group, self.config.batch.updates)]
        # The first update meets the old policy anyway. Only the later ones need a pass to remember it.
        batches = [first, *(self._with_old(batch, models) for batch in later)]
        stand_in = None if first.turns else metrics.stand_in(groups, models.learner)
        updates = [models.learner.update(batch, functools.partial(_with_old, self.loss), step) for batch in batches]
        values = metrics.progress(updates) | metrics.agreement(batches, updates, stand_in, step - 1)
        return Outcome(by_group, values | metrics.means(self._measure, batches, updates))

    @property
    def divergence(self) -> Divergence:
        """What evaluation measures against a teacher."""
        return Divergence(beta=1)

    def _batch(self, episodes: Sequence[ScoredEpisode], models: Models) -> Batch:
        options = self.config.algorithm
        if options.overlong_filter:
            episodes = [scored for scored in episodes if not scored.episode.truncated]
        # With no term but the advantage's, an episode that has none cannot change the gradient.
        skips = type(self).loss is Algorithm.loss and not (options.kl or options.entropy_bonus or models.teacher)
        live = [scored for scored in episodes if scored.advantage or not skips]
        batch = batch_of(live, episodes, options.average, self.config.sampling.max_tokens)
        if models.reference:
            plain = [replace(turn, experts=None) for turn in batch.turns]  # It routes as it did from the start.
            batch = adding(batch, reference=models.reference.score(plain).logprob)
        return self._taught(batch, live, models) if models.teacher else batch

    def _taught(self, batch: Batch, episodes: Sequence[ScoredEpisode], models: Models) -> Batch:
        assert models.teacher is not None
        return adding(batch, teacher=models.teacher.logprobs(models.teacher.reading(j[:2] for j in episodes)))

    def _with_old(self, batch: Batch, models: Models) -> Batch:
        records = self.config.algorithm.router_replay == "r2"
        if not (self.remembers_old or records):
            return batch
        old = models.learner.score(batch.turns, HeadOutputs(experts=records))
        if records:
            turns = (replace(turn, experts=chosen) for turn, chosen in zip(batch.turns, old.experts, strict=True))
            batch = replace(batch, turns=tuple(turns))
        return adding(batch, old=old.logprob)

    def _measure(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Values for each token, whose means are metrics."""
        options, values = self.config.algorithm, {}
        if "reference" in columns:
            values["kl"] = losses.kl(scores.logprob, columns["reference"], options.kl_estimator)
        if "teacher" in columns:
            values["teacher_kl"] = columns["old"] - columns["teacher"]
        if self.config.batch.updates > 1 and options.loss != "sapo":
            ratio, advantage = (
                losses.ratio(scores.logprob, columns["old"], columns["turn"], options),
                columns["advantage"],
            )
            if "teacher" in columns:
                advantage = advantage - options.teacher_weight * values["teacher_kl"]
            held = (
                ratio.clamp(max=options.cap) if options.loss == "cispo" else losses.clipped(ratio, advantage, options)
            )
            values["clipped"] = (held != ratio) & (advantage != 0)
        return values


def _with_old(loss: Loss, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
    return loss(scores, {"old": scores.logprob.detach(), **columns})
