"""What the APIs share in shaping a response, whole or as server-sent events."""

import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from treadle.chat.replies import Reply, ToolCall
from treadle.chat.tokenizer import ChatTokenizer
from treadle.gateway.bodies import Json, RequestBody
from treadle.gateway.completions import ChoiceProgress
from treadle.gateway.refusals import Refusal
from treadle.gateway.request import CompletionRequest
from treadle.records import Turn

ApiBody = TypeVar("ApiBody", bound=RequestBody)


@dataclass
class ResponseBuilder(Generic[ApiBody]):
    """For one request."""

    body: ApiBody
    request: CompletionRequest
    model: str
    codec: ChatTokenizer
    in_episode: bool
    name: str = field(default_factory=lambda: secrets.token_hex(12))

    def whole(self, choices: Sequence[ChoiceProgress]) -> Json:
        raise NotImplementedError

    def events(self, progress: ChoiceProgress) -> Iterator[Json]:
        """For what is new."""
        raise NotImplementedError

    def encoded(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def ending(self, failure: Refusal | None) -> str:
        """What follows a stream's last events."""
        raise NotImplementedError

    def _calls(self, reply: Reply) -> Sequence[ToolCall]:
        return reply.calls if self.request.parallel_tool_calls else reply.calls[:1]

    def _token_logprobs(self, turn: Turn, start: int = 0) -> list[Json]:
        tops = itertools.chain(turn.alternatives, itertools.repeat(()))
        return [
            self._token(token, logprob) | {"top_logprobs": [self._token(*other) for other in top]}
            for token, logprob, top in list(zip(turn.ids, turn.logprobs, tops, strict=False))[start:]
        ]

    def _token(self, token: int, logprob: float) -> Json:
        text = self.codec.verbatim([token])
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # The length that Mistral's templates insist on.


@dataclass
class ReplyBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    text: str = ""  # Of a call, its arguments.
    tool: str = ""
    id: str = field(default_factory=new_call_id)


@dataclass
class BlockBuilder(ResponseBuilder[ApiBody]):
    """For an API whose reply is a series of blocks, each of which a stream opens, extends and closes."""

    blocks: list[ReplyBlock] = field(default_factory=list)

    def whole(self, choices: Sequence[ChoiceProgress]) -> Json:
        (last,) = choices
        for _ in self._block_events(last):
            pass
        return self._response(last)

    def _block_events(self, progress: ChoiceProgress) -> Iterator[Json]:
        reply = progress.reply
        answering = any(block.kind == "text" for block in self.blocks)
        if not answering:
            yield from self._extend("reasoning", reply.reasoning, progress)
        yield from self._extend("text", reply.content, progress)
        if not progress.done:
            return
        yield from self._extend("reasoning", reply.reasoning, progress)  # Any that came late, to keep the text whole.
        for call in self._calls(reply):
            yield from self._open(ReplyBlock("call", len(self.blocks), tool=call.name), progress)
            yield self._add(json.dumps(call.arguments, ensure_ascii=False))
        if all(block.kind == "reasoning" for block in self.blocks):  # Clients look for an answer, even an empty one.
            yield from self._open(ReplyBlock("text", len(self.blocks)), progress)
        yield from self._closed(self.blocks[-1], progress)

    def _extend(self, kind: Literal["reasoning", "text"], text: str, progress: ChoiceProgress) -> Iterator[Json]:
        if new := text[sum(len(block.text) for block in self.blocks if block.kind == kind) :]:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(ReplyBlock(kind, len(self.blocks)), progress)
            yield self._add(new)

    def _open(self, block: ReplyBlock, progress: ChoiceProgress) -> Iterator[Json]:
        if self.blocks:
            yield from self._closed(self.blocks[-1], progress)
        self.blocks.append(block)
        yield from self._opened(block)

    def _add(self, text: str) -> Json:
        self.blocks[-1].text += text
        return self._delta(self.blocks[-1], text)

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        raise NotImplementedError

    def _delta(self, block: ReplyBlock, text: str) -> Json:
        raise NotImplementedError

    def _closed(self, block: ReplyBlock, progress: ChoiceProgress) -> Iterator[Json]:
        raise NotImplementedError

    def _response(self, last: ChoiceProgress) -> Json:
        raise NotImplementedError
