"""A request on its way through the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle.records import FinishReason, Ids, Request, Turn

Detokenize = Callable[[Sequence[int]], str]


@dataclass(eq=False)
class Sample:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    experts: list[NDArray[np.int16]] = field(default_factory=list)  # Runs of the rows of `Turn.experts`.

    @property
    def tokens(self) -> Ids:
        return (*self.request.context, *self.ids)

    @property
    def last_token(self) -> int:
        return self.ids[-1] if self.ids else self.request.context[-1]

    def add(self, token: int, logprob: float, version: int) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)

    def finish_reason(self, detokenize: Detokenize) -> FinishReason | None:
        """Whether the newest token ends the sample."""
        if self.ids[-1] in self.request.stop_ids:
            return "stop"
        if stops := self.request.stop:
            # A token is at least one byte. One more, since some tokenizers drop the first token's leading space.
            tail = detokenize(self.ids[-1 - max(len(stop.encode()) for stop in stops) :])
            if any(stop in tail for stop in stops):
                return "stop"
        return "length" if len(self.ids) == self.request.max_tokens else None

    def turn(self, reason: FinishReason) -> Turn:
        experts = np.concatenate(self.experts) if self.experts else None
        return Turn(self.request.context, tuple(self.ids), tuple(self.logprobs), tuple(self.versions), reason, experts)
