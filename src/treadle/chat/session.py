"""One episode as the gateway sees it: its conversation, its limits, and the turns that it has sampled."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from treadle.chat.conversation import Conversation
from treadle.config.agents import EpisodeConfig
from treadle.errors import InputError
from treadle.records import Request, Turn


class LimitReached(InputError):
    pass


@dataclass
class Session:
    conversation: Conversation
    template: Request  # How each of its calls samples. Their ids and seeds follow from this one's.
    limits: EpisodeConfig
    turns: dict[int, Turn] = field(default_factory=dict)  # By the order in which they were asked for.
    broken: Exception | None = None  # What the engine raised, which is no fault of the agent.
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _reserved: dict[int, int] = field(default_factory=dict)  # For each call under way, the tokens that it may take.
    _own_seconds: float = 0.0
    _since: float = field(default_factory=time.monotonic)

    @contextlib.contextmanager
    def calling(self, asked: Request) -> Iterator[tuple[int, Request]]:
        """The turn's number, and what is really sampled: the agent can only make a completion shorter."""
        if len(self.turns) + len(self._reserved) >= self.limits.turns:
            raise LimitReached(f"This episode has used all {self.limits.turns} of its episode.turns.")
        used = sum(len(turn.ids) for turn in self.turns.values()) + sum(self._reserved.values())
        if (left := self.limits.tokens - used if self.limits.tokens else asked.max_tokens) < 1:
            raise LimitReached(f"This episode has used all {self.limits.tokens} of its episode.tokens.")
        request = replace(
            self.template.for_turn(number := next(self._numbers), asked.context),
            id=asked.id,
            max_tokens=min(asked.max_tokens, self.template.max_tokens, left),
            stop=(*self.template.stop, *asked.stop),
            alternatives=asked.alternatives,
            continues=True,
        )
        self._own_seconds, self._reserved[number] = self.seconds, request.max_tokens
        try:
            yield number, request
        finally:
            del self._reserved[number]
            self._since = time.monotonic()

    @property
    def seconds(self) -> float:
        """Those in which it was not waiting for the model."""
        return self._own_seconds + (0 if self._reserved else time.monotonic() - self._since)
