"""Plays all of a step's episodes at once, so that rewards are computed while other samples are still decoding."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.config.rollout import EvalConfig, SamplingConfig
from treadle.protocols import Engine, Environment, Grader
from treadle.records import Episode, Group, Prompt, Request, Turn
from treadle.system.threads import Background

Result = TypeVar("Result")


@dataclass(frozen=True)
class Collector:
    engine: Engine
    environments: Mapping[str, Environment]  # By source.
    grader: Grader
    background: Background
    seed: int
    stop_ids: frozenset[int]  # The model's own.
    check: Callable[[], None] = lambda: None  # Raises to give up on all that is being collected.

    def start(
        self, stream: str, prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: SamplingConfig
    ) -> Callable[[], list[Group]]:
        """Returns what waits for a group for each (draw, prompt). A stream's randomness is apart from any other's."""
        playing = self.background.start(self._groups(stream, prompts, samples, sampling))
        # On the waiting thread, so that a role's batch is all the groups, and the loss of its worker reaches the loop.
        return lambda: self.grader.finish(self.background.wait(playing, self.check), isinstance(sampling, EvalConfig))

    async def _groups(
        self, stream: str, prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: SamplingConfig
    ) -> list[Group]:
        groups = await _all(self._group(stream, draw, prompt, samples, sampling) for draw, prompt in prompts)
        if isinstance(sampling, EvalConfig):
            await self.engine.flush()  # Prefixes left in the cache would change the rounding of what is sampled next.
        return groups

    async def _group(self, stream: str, draw: int, prompt: Prompt, samples: int, sampling: SamplingConfig) -> Group:
        episodes = await _all(self._play(f"{stream}/{draw}", n, prompt, sampling) for n in range(samples))
        return await self.grader.together(Group(draw, prompt, tuple(episodes)), isinstance(sampling, EvalConfig))

    async def _play(self, group: str, index: int, prompt: Prompt, sampling: SamplingConfig) -> Episode:
        template = Request(
            id=f"{self.seed}/{group}/{index}",
            context=(),
            seed=0,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            stop_ids=self.stop_ids | set(sampling.stop_ids),
            stop=sampling.stop,
            group=group,
        )
        return await self.environments[prompt.source](prompt, template)


async def _all(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The first error cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(it) for it in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def responses(prompts: Iterable[tuple[int, Prompt]]) -> list[Group]:
    """For each (draw, prompt), a group of what the data has: its response, its chat or its pair."""
    return [
        Group(draw, it, it.episodes or (Episode((Turn(it.ids, it.response, (), (), "stop"),)),)) for draw, it in prompts
    ]


@dataclass(frozen=True)
class Evaluation:
    """The groups of each held-out set. They have the same seeds every time, so that only the weights differ."""

    collector: Collector | None  # None if there is no engine, and the data's own responses stand in.
    sets: Mapping[str, Sequence[Prompt]]
    config: EvalConfig

    def due(self, step: int) -> bool:
        return self.config.every > 0 and step % self.config.every == 0

    def collect(self) -> Iterator[tuple[str, list[Group]]]:
        collector = self.collector
        for name, prompts in self.sets.items():
            if collector is None:
                yield name, responses(enumerate(prompts))
                continue
            yield name, collector.start(f"eval/{name}", list(enumerate(prompts)), self.config.samples, self.config)()


@dataclass(frozen=True)
class SingleTurn:
    """One completion, graded."""

    engine: Engine
    grader: Grader

    async def __call__(self, prompt: Prompt, template: Request) -> Episode:
        return await self.grader(prompt, Episode((await self.engine.generate(template.for_turn(0, prompt.ids)),)))
