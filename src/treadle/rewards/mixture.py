"""In a mixture, each prompt is graded by the rewards of its source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.records import Episode, Group, Prompt
from treadle.rewards.grader import RewardGrader
from treadle.runtime.workers import WorkerGroup


@dataclass(frozen=True)
class SourceGraders:
    """Sources that have the run's own rewards share one grader."""

    by_source: Mapping[str, RewardGrader]

    @property
    def _distinct(self) -> list[RewardGrader]:
        return list(dict.fromkeys(self.by_source.values()))

    def connect(self, replicas: Mapping[str, WorkerGroup[Any]]) -> None:
        for grader in self._distinct:
            grader.connect(replicas)

    def check(self, prompts: Sequence[Prompt]) -> None:
        for source in dict.fromkeys(prompt.source for prompt in prompts):
            self.by_source[source].check([prompt for prompt in prompts if prompt.source == source])

    async def __call__(self, prompt: Prompt, episode: Episode) -> Episode:
        return await self.by_source[prompt.source](prompt, episode)

    async def together(self, group: Group, evaluating: bool = False) -> Group:
        return await self.by_source[group.prompt.source].together(group, evaluating)

    def finish(self, groups: Sequence[Group], evaluating: bool = False) -> list[Group]:
        graded: dict[int, Group] = {}
        for grader in self._distinct:
            own = {at: group for at, group in enumerate(groups) if self.by_source[group.prompt.source] is grader}
            graded |= zip(own, grader.finish(list(own.values()), evaluating), strict=True)
        return [graded[at] for at in range(len(groups))]
