"""PPO: a critic's values give each token its own advantage, by GAE, and the KL penalty is part of the reward."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms import losses
from treadle.algorithms.advantages import gae, whitened
from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import Models
from treadle.algorithms.updates import Metrics, ScoredEpisode, adding, batch_of, progress, run_updates, split
from treadle.records import Batch, Group, Outcome, Scores


class Ppo(BaseAlgorithm):
    config_defaults = {"algorithm.credit": "turn"}

    def roles(self) -> Collection[str]:
        return [*super().roles(), "critic", *(["reference"] if self.config.algorithm.kl else ())]

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        options, advantage = self.config.algorithm, columns["advantage"]
        loss = losses.policy_gradient(scores.logprob, advantage, columns, self.config.correction, options)
        loss = loss - options.entropy_bonus * scores.entropy if options.entropy_bonus else loss
        if options.loss != "clip":
            return loss, {}
        ratio = losses.ratio(scores.logprob, columns["old"], columns["turn"], options)
        return loss, {"clipped": losses.clipped(ratio, advantage, options) != ratio}

    def value_loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        assert scores.value is not None
        errors, old = (scores.value - columns["return"]).square(), columns["value"]
        if (clip := self.config.algorithm.value_clip) is not None:
            errors = torch.maximum(errors, (scores.value.clamp(old - clip, old + clip) - columns["return"]).square())
        return errors / 2

    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        """In the logs, an episode's advantage is its reward."""
        config, critic = self.config, models.critic
        assert critic
        rewards = [[episode.reward if episode.length else None for episode in group.episodes] for group in groups]
        batches = [self._batch(part, models) for part in split(groups, rewards, config.batch.updates)]
        metrics = _measured(batches)
        if config.algorithm.whiten:
            advantages = whitened([batch.columns["advantage"] for batch in batches])
            batches = [adding(batch, advantage=values) for batch, values in zip(batches, advantages, strict=True)]
        batches *= config.algorithm.epochs
        updates = [critic.update(_unrouted(batch), self.value_loss, step) for batch in batches]
        metrics |= {f"critic/{name}": value for name, value in progress(updates).items()}
        if not config.critic or step > config.critic.warmup:
            records_routing = config.algorithm.router_replay == "r2"
            metrics |= run_updates(
                batches, self.loss, None, groups, models.learner, step, needs_old=True, records_routing=records_routing
            )
        return Outcome(rewards, metrics)

    def _batch(self, episodes: Sequence[ScoredEpisode], models: Models) -> Batch:
        options = self.config.algorithm
        assert models.critic
        if options.overlong_filter:
            episodes = [scored for scored in episodes if not scored.episode.truncated]
        batch = batch_of(episodes, episodes, options.average, self.config.sampling.max_tokens)
        values = models.critic.score(_unrouted(batch).turns).value
        values = np.zeros(0, np.float32) if values is None else values
        ends = np.cumsum([scored.episode.length for scored in episodes], dtype=np.int64)
        rewards = np.zeros(len(values))
        for end, (_, episode, _) in zip(ends, episodes, strict=True):
            if options.credit == "episode":
                rewards[end - 1] = episode.reward
            else:  # A turn with no tokens leaves its reward to the one before.
                places = np.cumsum([len(turn.ids) for turn in episode.turns]).clip(min=1)
                np.add.at(rewards, end - episode.length + places - 1, episode.rewards_by_turn)
        if models.reference or options.epochs > 1:
            batch = adding(batch, old=models.learner.score(batch.turns).logprob)
        if reference := models.reference:
            kl = batch.columns["old"] - reference.logprobs(
                reference.reading((it.prompt, it.episode) for it in episodes)
            )
            batch, rewards = adding(batch, kl=kl), rewards - options.kl * kl
        advantages = gae(rewards, values, ends, options.gamma, options.lam)
        return adding(batch, value=values, advantage=advantages, **{"return": advantages + values})


def _unrouted(batch: Batch) -> Batch:
    """The policy's experts are not the critic's."""
    return replace(batch, turns=tuple(replace(turn, experts=None) for turn in batch.turns))


def _measured(batches: Sequence[Batch]) -> Metrics:
    def whole(name: str) -> NDArray[np.float64]:
        return np.concatenate([batch.columns.get(name, ()) for batch in batches], dtype=np.float64)

    values, returns, kl = whole("value"), whole("return"), whole("kl")
    if not len(values):
        return {}
    explained = float(1 - (returns - values).var() / returns.var()) if returns.var() else None
    metrics = {"critic/value": float(values.mean()), "critic/explained_variance": explained}
    return metrics | ({"kl": float(kl.mean())} if len(kl) else {})
