"""The groups of each training step: sampled, with flat ones replaced and long ones penalised, or read from the data."""

import math
import statistics
from dataclasses import dataclass, replace

from treadle.config.algorithm import AlgorithmConfig
from treadle.config.schema import BatchConfig, SamplingConfig
from treadle.records import Episode, Group, Sampled
from treadle.rollout.collector import Collector, responses
from treadle.rollout.draws import Draws


@dataclass(frozen=True)
class Rollout:
    collector: Collector | None  # None if no step samples.
    draws: Draws
    batch: BatchConfig
    sampling: SamplingConfig
    options: AlgorithmConfig

    def collect(self, step: int) -> Sampled:
        if not is_on_policy(step, self.options.on_policy):
            return Sampled(responses(self.draws.take(self.batch.prompts)))
        groups = self._sample(self.batch.prompts)
        sampled = self._without_flat(groups) if self.options.dynamic_sampling else Sampled(groups)
        if not self.options.overlong_buffer:
            return sampled
        groups = [replace(group, episodes=tuple(map(self._penalised, group.episodes))) for group in sampled.groups]
        return replace(sampled, groups=groups)

    def _sample(self, count: int) -> list[Group]:
        assert self.collector is not None
        return self.collector.collect("train", self.draws.take(count), self.batch.samples, self.sampling)

    def _without_flat(self, groups: list[Group]) -> Sampled:
        wanted = self.batch.prompts
        for _ in range(self.options.redraws):
            if missing := wanted - sum(not group.flat for group in groups):
                groups = groups + self._sample(missing)
        ranked = sorted(groups, key=lambda group: group.flat)
        self.draws.trained(group.draw for group in ranked[wanted:])
        rewards = [episode.reward for group in groups for episode in group.episodes if episode.reward is not None]
        mean = statistics.fmean(rewards) if rewards else None
        return Sampled(ranked[:wanted], {"dropped_groups": len(groups) - wanted, "sampled_reward": mean})

    def _penalised(self, episode: Episode) -> Episode:
        buffer, longest = self.options.overlong_buffer, max(len(turn.ids) for turn in episode.turns)
        penalty = max(min((self.sampling.max_tokens - buffer - longest) / buffer, 0.0), -1.0)
        reward = None if episode.reward is None else episode.reward + penalty
        return replace(episode, reward=reward, scores={**episode.scores, "overlong": penalty})


def is_on_policy(step: int, share: float) -> bool:
    """Spread evenly, from the first step on, so that any stretch of a run has its share."""
    return math.ceil(round(step * share, 9)) > math.ceil(round((step - 1) * share, 9))
