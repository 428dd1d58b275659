"""GRPO and its family: advantages from the rewards within a group, and a clipped policy-gradient loss."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from treadle.algorithms import advantages, losses
from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import Models
from treadle.algorithms.updates import ScoredEpisode, adding, batch_of, run_updates, split
from treadle.records import Batch, Group, Outcome, Scores


class Algorithm(BaseAlgorithm):
    """GRPO, as `config.algorithm` sets it. Override `advantages`, `loss` or the whole `step` to make your own."""

    remembers_old = True  # Whether `loss` reads the column `old`.

    def roles(self) -> Collection[str]:
        """A loss gets a column of log-probabilities from each scoring role, under the role's name."""
        optional = {"reference": self.config.algorithm.kl, "teacher": self.config.teachers}
        return [*super().roles(), *(name for name, wanted in optional.items() if wanted)]

    def advantages(self, groups: Sequence[Group]) -> Sequence[Sequence[float | None]]:
        """A value for each episode of each group. None leaves the episode out."""
        if not self.config.rewarded:
            return [[0.0] * len(group.episodes) for group in groups]
        rewards = [[episode.reward for episode in group.episodes] for group in groups]
        estimated = advantages.estimate(self.config.algorithm.advantage, rewards)
        only_taught = {name for name, task in self.config.tasks.items() if name and not task.rewarded}
        return [
            [0.0] * len(values) if only_taught and group.prompt.source in only_taught else values
            for group, values in zip(groups, estimated, strict=True)
        ]

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        """The loss of each token of a micro-batch. It runs on the trainer, on a copy of this object."""
        options, advantage = self.config.algorithm, columns["advantage"]
        if "teacher" in columns:
            advantage = advantage + options.teacher_weight * (columns["teacher"] - columns["old"])
        loss = losses.policy_gradient(scores.logprob, advantage, columns, self.config.correction, options)
        if options.kl:
            loss = loss + options.kl * losses.kl(scores.logprob, columns["reference"], options.kl_estimator)
        return loss - options.entropy_bonus * scores.entropy if options.entropy_bonus else loss

    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        options = self.config.algorithm
        by_turn = advantages.by_turn(groups, options.gamma, self.advantages) if options.credit == "turn" else []
        firsts = [[None if it is None else next(iter(it), 0.0) for it in group] for group in by_turn]
        by_group = firsts or self.advantages(groups)
        batches = [self._batch(part, models) for part in split(groups, by_turn or by_group, self.config.batch.updates)]
        metrics = run_updates(
            batches,
            self.loss,
            self._measure,
            groups,
            models.learner,
            step,
            needs_old=self.remembers_old,
            records_routing=self.config.algorithm.router_replay == "r2",
        )
        return Outcome(by_group, metrics, by_turn)

    def _batch(self, episodes: Sequence[ScoredEpisode], models: Models) -> Batch:
        options = self.config.algorithm
        if options.overlong_filter:
            episodes = [scored for scored in episodes if not scored.episode.truncated]
        # With no term but the advantage's, an episode that has none cannot change the gradient.
        skips = type(self).loss is Algorithm.loss and not (options.kl or options.entropy_bonus or models.teacher)
        live = [scored for scored in episodes if any(scored.by_turn) or not skips]
        batch = batch_of(live, episodes, options.average, self.config.sampling.max_tokens)
        pairs = [(scored.prompt, scored.episode) for scored in live]
        return adding(batch, **{name: model.logprobs(model.reading(pairs)) for name, model in models.frozen.items()})

    def _measure(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Values for each token, whose means are metrics."""
        options, values = self.config.algorithm, {}
        if "reference" in columns:
            values["kl"] = losses.kl(scores.logprob, columns["reference"], options.kl_estimator)
        if "teacher" in columns:
            values["teacher_kl"] = columns["old"] - columns["teacher"]
        if self.config.batch.updates > 1 and options.loss != "sapo":
            ratio = losses.ratio(scores.logprob, columns["old"], columns["turn"], options)
            advantage = columns["advantage"]
            if "teacher" in columns:
                advantage = advantage - options.teacher_weight * values["teacher_kl"]
            if options.loss == "cispo":
                clipped = ratio.clamp(max=options.cap)
            else:
                clipped = losses.clipped(ratio, advantage, options)
            values["clipped"] = (clipped != ratio) & (advantage != 0)
        return values
