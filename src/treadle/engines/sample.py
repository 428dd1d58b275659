"""A request on its way through an engine."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle.engines.constraint import Constraint
from treadle.errors import InputError, RunError
from treadle.images import ImageLayout, ImageToken, has_images, with_placeholders
from treadle.records import FinishReason, Ids, Request, TopLogprobs, Turn

Detokenize = Callable[[Sequence[int]], str]


@dataclass(eq=False, slots=True)
class Sample:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    experts: list[NDArray[np.int16]] = field(default_factory=list)  # Runs of the rows of `Turn.experts`.
    alternatives: list[TopLogprobs] = field(default_factory=list)
    constraint: Constraint | None = None  # The scheduler makes it of the request's grammar.
    draft: Ids = ()  # A guess at its next tokens, for the coming pass to check.

    def __post_init__(self) -> None:
        if begun := self.request.begun:
            self.ids, self.logprobs, self.versions = list(begun.ids), list(begun.logprobs), list(begun.versions)
            self.experts = [] if begun.experts is None else [begun.experts]
            self.alternatives = list(begun.alternatives)

    @property
    def tokens(self) -> Ids:
        return (*self.request.context, *self.ids)

    @property
    def length(self) -> int:
        return len(self.request.context) + len(self.ids)

    @property
    def last_token(self) -> int:
        return self.ids[-1] if self.ids else self.request.context[-1]

    @property
    def shift(self) -> int:
        """What RoPE adds to the position of each token after the context. Under M-RoPE, images make it negative."""
        context = self.request.context
        return int(ImageLayout.of(context).rope[0, -1]) + 1 - len(context) if has_images(context) else 0

    def allowed(self, *unread: int) -> bytes | None:
        """The mask of its next token, after any that were drawn and are not yet among its `ids`."""
        return self.constraint.allowed([*self.ids, *unread]) if self.constraint else None

    def add(self, token: int, logprob: float, version: int, detokenize: Detokenize) -> FinishReason | None:
        """Returns why this token ends the sample, if it does."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if token in self.request.stop_ids:
            return "stop"
        if stops := self.request.stop:
            # A token is at least one byte. One more, since some tokenizers drop the first token's leading space.
            tail = detokenize(self.ids[-1 - max(len(stop.encode()) for stop in stops) :])
            if any(stop in tail for stop in stops):
                return "stop"
        return "length" if len(self.ids) == self.request.max_tokens else None

    def turn(self, reason: FinishReason) -> Turn:
        read = self.length - 1  # Its last pass may have read a draft beyond its end.
        experts = np.concatenate(self.experts)[:read] if self.experts else None
        return Turn(
            self.request.context,
            tuple(self.ids),
            tuple(self.logprobs),
            tuple(self.versions),
            reason,
            experts,
            tuple(self.alternatives),
            allowed=tuple(self.constraint.masks[: len(self.ids)]) if self.constraint else (),
        )


def check_request(request: Request, serving: bool, open_ids: Container[str], vocabulary: int, longest: int) -> None:
    """Refuse a request that cannot be served. Some engines would crash on it."""
    if not serving:
        raise RunError("The engine is asleep, or has not been given verified weights.")
    if request.id in open_ids:
        raise InputError(f"The request id {request.id} is in use.")
    ids = with_placeholders(request.context)
    if not ids or not 0 <= min(ids) <= max(ids) < vocabulary:
        raise InputError(f"A context needs at least one token, and ids from 0 to {vocabulary - 1}.")
    if isinstance(request.context[-1], ImageToken):
        raise InputError("A context cannot end inside an image.")
    if not 1 <= request.max_tokens <= longest - len(request.context):
        raise InputError(
            f"A context of {len(request.context)} tokens and max_tokens of {request.max_tokens} "
            f"do not fit the limit of {longest}."
        )
