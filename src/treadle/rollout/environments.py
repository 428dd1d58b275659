"""What happens between a prompt and its reward."""

from dataclasses import dataclass

from treadle.protocols import Engine, Grader
from treadle.records import Episode, Prompt, Request


@dataclass(frozen=True)
class SingleTurn:
    """One completion, graded."""

    engine: Engine
    grader: Grader

    async def __call__(self, prompt: Prompt, template: Request) -> Episode:
        return await self.grader(prompt, Episode((await self.engine.generate(template.for_turn(0, prompt.ids)),)))
