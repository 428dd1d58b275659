"""The groups of each training step: which prompts are drawn, and what is sampled or read for them."""

import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from treadle.config.algorithm import AlgorithmConfig
from treadle.config.rollout import BatchConfig, SamplingConfig
from treadle.data.mixture import Curriculum
from treadle.records import Episode, Group, Position, Prompt, Sampled
from treadle.rollout.collector import Collector, responses


class Draws:
    def __init__(self, prompt: Callable[[int], Prompt | None]) -> None:
        """A draw that has no prompt is passed over."""
        self._prompt = prompt
        self.seek(Position())

    def seek(self, position: Position) -> None:
        """Draws that were pending are made again, before any new ones."""
        self._cursor = position.cursor
        self._again = list(position.pending)
        self._pending = set(position.pending)

    @property
    def position(self) -> Position:
        return Position(self._cursor, tuple(sorted(self._pending)))

    def take(self, count: int) -> list[tuple[int, Prompt]]:
        taken: list[tuple[int, Prompt]] = []
        while len(taken) < count:
            if not self._again:
                self._again.append(self._cursor)
                self._cursor += 1
            draw = self._again.pop(0)
            self._pending.discard(draw)
            prompt = self._prompt(draw)
            if prompt is not None:
                self._pending.add(draw)
                taken.append((draw, prompt))
        return taken

    def trained(self, draws: Iterable[int]) -> None:
        self._pending.difference_update(draws)


@dataclass(frozen=True)
class Rollout:
    collector: Collector | None  # None if no step samples.
    draws: Draws
    batch: BatchConfig
    sampling: SamplingConfig
    options: AlgorithmConfig
    staleness: int = 0
    steps: int = sys.maxsize
    curriculum: Curriculum | None = None  # What `draws` takes its prompts from, if it is to be told how they did.
    _ahead: dict[int, Callable[[], list[Group]]] = field(default_factory=dict)  # By step: those that have been started.

    @property
    def samples(self) -> bool:
        """Whether any step does."""
        return self.options.on_policy > 0

    def collect(self, step: int) -> Sampled:
        """The next `staleness` steps are started too, so none has a token more than that many versions old."""
        if min(self._ahead, default=step) < step:
            self._give_back()
        for coming in range(step, min(step + self.staleness, self.steps) + 1):
            if coming not in self._ahead:
                self._ahead[coming] = self._start(self.batch.prompts, is_on_policy(coming, self.options.on_policy))
        groups = self._observed(self._ahead.pop(step)())
        if not is_on_policy(step, self.options.on_policy):
            return Sampled(groups)
        sampled = self._without_flat(groups) if self.options.dynamic_sampling else Sampled(groups)
        lag = {"staleness": _mean_lag(step, sampled.groups)} if self.staleness else {}
        known = self.curriculum.metrics() if self.curriculum else {}
        return Sampled(self._with_penalties(sampled.groups), {**sampled.metrics, **lag, **known})

    def collect_given(self, step: int, prompts: Sequence[Prompt], earlier: int) -> Sampled:
        """For a user's own prompts, after `earlier` groups in this step. Their draws count down from -1."""
        numbered = [(-number, prompt) for number, prompt in enumerate(prompts, earlier + 1)]
        if not (self.collector and is_on_policy(step, self.options.on_policy)):
            return Sampled(responses(numbered))
        groups = self.collector.start(f"step-{step}", numbered, self.batch.samples, self.sampling)()
        return Sampled(self._with_penalties(groups))

    def _give_back(self) -> None:
        """A user's loop has skipped a step's prompts. They come next, as after a resume, and from newer weights."""
        while self._ahead:
            self._ahead.popitem()[1]()
        self.draws.seek(self.draws.position)

    def _start(self, count: int, samples: bool = True) -> Callable[[], list[Group]]:
        prompts = self.draws.take(count)
        if not (samples and self.collector):
            return lambda: responses(prompts)
        return self.collector.start("train", prompts, self.batch.samples, self.sampling)

    def _observed(self, groups: list[Group]) -> list[Group]:
        if self.curriculum:
            self.curriculum.observe(groups)
        return groups

    def _without_flat(self, groups: list[Group]) -> Sampled:
        wanted = self.batch.prompts
        for _ in range(self.options.redraws):
            if missing := wanted - sum(not group.flat for group in groups):
                groups = groups + self._observed(self._start(missing)())
        ranked = sorted(groups, key=lambda group: group.flat)
        self.draws.trained(group.draw for group in ranked[wanted:])
        rewards = [episode.reward for group in groups for episode in group.episodes if episode.reward is not None]
        mean = statistics.fmean(rewards) if rewards else None
        return Sampled(ranked[:wanted], {"dropped_groups": len(groups) - wanted, "sampled_reward": mean})

    def _with_penalties(self, groups: list[Group]) -> list[Group]:
        if not self.options.overlong_buffer:
            return groups
        return [replace(group, episodes=tuple(map(self._penalised, group.episodes))) for group in groups]

    def _penalised(self, episode: Episode) -> Episode:
        buffer = self.options.overlong_buffer
        longest = max((len(turn.ids) for turn in episode.turns), default=0)
        penalty = max(min((self.sampling.max_tokens - buffer - longest) / buffer, 0.0), -1.0)
        reward = None if episode.reward is None else episode.reward + penalty
        return replace(episode, reward=reward, scores={**episode.scores, "overlong": penalty})


def _mean_lag(step: int, groups: Sequence[Group]) -> float | None:
    """How many versions the mean token is behind the weights that train on it."""
    turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
    lags = [step - 1 - version for turn in turns for version in turn.versions]
    return statistics.fmean(lags) if lags else None


def is_on_policy(step: int, share: float) -> bool:
    """Spread evenly, from the first step on, so that any stretch of a run has its share."""
    return math.ceil(round(step * share, 9)) > math.ceil(round((step - 1) * share, 9))
