"""What happens between a prompt and its reward."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from treadle.protocols import Grader
from treadle.records import Episode, Ids, Prompt, Turn


@dataclass(frozen=True)
class SingleTurn:
    """One completion, graded."""

    grader: Grader

    async def __call__(self, prompt: Prompt, sample: Callable[[Ids], Awaitable[Turn]]) -> Episode:
        return await self.grader(prompt, [await sample(prompt.ids)])
