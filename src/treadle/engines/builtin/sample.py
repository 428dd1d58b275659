"""A request on its way through the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from treadle.records import FinishReason, Ids, Request, Turn

Detokenize = Callable[[Sequence[int]], str]


@dataclass(eq=False)
class Sample:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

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
        return Turn(self.request.context, tuple(self.ids), tuple(self.logprobs), tuple(self.versions), reason)
