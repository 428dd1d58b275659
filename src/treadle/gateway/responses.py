"""A request's choices, as the JSON of OpenAI's responses and of their streamed chunks."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle.chat.replies import Reply
from treadle.chat.tokenizer import ChatTokenizer
from treadle.gateway.bodies import ChatBody, RequestBody
from treadle.gateway.completions import ChoiceProgress
from treadle.records import Turn

Json = dict[str, Any]
_NOTHING = ChoiceProgress(0, Turn((), (), (), (), "length"), Reply(""), done=False)


def error(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    return {
        "error": {"message": message, "type": kinds.get(status, "invalid_request_error"), "param": param, "code": code}
    }


class ResponseBuilder:
    """Builds the response to one request, or its streamed chunks."""

    def __init__(self, body: RequestBody, model: str, codec: ChatTokenizer) -> None:
        self._body = body
        self._tokenizer = codec
        self._chat = isinstance(body, ChatBody)
        self._sent: dict[int, ChoiceProgress] = {}
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def response(self, choices: Sequence[ChoiceProgress]) -> Json:
        """A whole response or, in a stream, a chunk of what is new."""
        shaped = [self._choice(choice, self._sent.get(choice.index, _NOTHING)) for choice in choices]
        self._sent |= {choice.index: choice for choice in choices}
        return self._head | {"choices": shaped} | ({} if choices and self._body.stream else {"usage": self._usage()})

    def chunks(self, progress: ChoiceProgress) -> Iterator[Json]:
        """Clients expect a choice's first chunk to hold its role alone."""
        if self._chat and progress.index not in self._sent:
            yield self.response([replace(_NOTHING, index=progress.index)])
        yield self.response([progress])

    def _choice(self, now: ChoiceProgress, before: ChoiceProgress) -> Json:
        ending = "length" if now.turn.finish_reason == "length" else "stop"
        reason = "tool_calls" if now.reply.calls else ending
        choice: Json = {"index": now.index, "finish_reason": reason if now.done else None, "logprobs": None}
        if self._body.alternatives is not None:
            choice["logprobs"] = self._logprobs(now.turn, len(before.turn.ids))
        content = now.reply.content[len(before.reply.content) :]
        if not self._chat:
            return choice | {"text": content}
        message: Json = {"role": "assistant"} if before is _NOTHING else {}
        message["content"] = content or (None if now.reply.calls else "")
        if reasoning := now.reply.reasoning[len(before.reply.reasoning) :]:
            message["reasoning_content"] = reasoning
        if now.reply.calls:
            message["tool_calls"] = self._calls(now.reply)
        choice |= {"malformed_tool_call": True} if now.reply.malformed else {}
        return choice | {"delta" if self._body.stream else "message": message}

    def _calls(self, reply: Reply) -> list[Json]:
        calls = reply.calls if getattr(self._body, "parallel_tool_calls", True) else reply.calls[:1]
        return [
            {
                **({"index": index} if self._body.stream else {}),
                "id": secrets.token_hex(5)[:9],  # The length that Mistral's templates insist on.
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(calls)
        ]

    def _logprobs(self, turn: Turn, start: int) -> Json:
        tops = itertools.chain(turn.alternatives, itertools.repeat(()))
        rows = list(zip(turn.ids, turn.logprobs, tops, strict=False))[start:]
        if self._chat:
            return {
                "content": [
                    self._token(token, logprob) | {"top_logprobs": [self._token(*other) for other in top]}
                    for token, logprob, top in rows
                ]
            }
        texts = [self._tokenizer.verbatim([token]) for token, _, _ in rows]
        offsets = itertools.accumulate(map(len, texts), initial=len(self._tokenizer.verbatim(turn.ids[:start])))
        return {
            "tokens": texts,
            "token_logprobs": [logprob for _, logprob, _ in rows],
            "top_logprobs": [{self._tokenizer.verbatim([other]): value for other, value in top} for _, _, top in rows],
            "text_offset": list(offsets)[:-1],
        }

    def _token(self, token: int, logprob: float) -> Json:
        text = self._tokenizer.verbatim([token])
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    def _usage(self) -> Json:
        prompt = sum(len(it.turn.context) for it in self._sent.values() if it.index % self._body.n == 0)
        completion = sum(len(it.turn.ids) for it in self._sent.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
