"""Grades completions that are already written, with no model. Their UTF-8 bytes stand in for tokens."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from treadle.config.rollout import RewardConfig
from treadle.records import Episode, Group, Prompt, Turn
from treadle.rewards.grader import RewardGrader

_AT_ONCE = 1024


class Bytes:
    def verbatim(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode()

    text = verbatim


def grade(rewards: Sequence[RewardConfig], written: Sequence[tuple[Prompt, str]]) -> Iterator[Episode]:
    longest = max(len(completion.encode()) for _, completion in written)
    with closing(RewardGrader(rewards, Bytes(), max(longest, 1))) as grader:
        grader.start()
        grader.check([prompt for prompt, _ in written])
        remaining = iter(written)
        while some := list(itertools.islice(remaining, _AT_ONCE)):
            yield from asyncio.run(_all(grader, some))


async def _all(grader: RewardGrader, written: Iterable[tuple[Prompt, str]]) -> list[Episode]:
    async def one(prompt: Prompt, completion: str) -> Episode:
        asked = "\n".join(message["content"] for message in prompt.messages)
        turn = Turn(tuple(asked.encode()), tuple(completion.encode()), (), (), "stop")
        episode = await grader(prompt, Episode((turn,)))
        return (await grader.together(Group(prompt.line, prompt, (episode,)))).episodes[0]

    return await asyncio.gather(*itertools.starmap(one, written))
