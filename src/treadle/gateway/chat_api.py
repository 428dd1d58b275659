"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from treadle.chat.replies import Reply
from treadle.errors import InputError
from treadle.gateway.bodies import MAX_MESSAGES, Json, Many, RequestBody, Stops, tool_call
from treadle.gateway.builders import ResponseBuilder, new_call_id
from treadle.gateway.completions import ChoiceProgress
from treadle.gateway.refusals import Refusal
from treadle.gateway.request import CompletionRequest, Effort
from treadle.images import with_placeholders
from treadle.records import Turn

MAX_CHOICES = 128
_NOTHING = ChoiceProgress(0, Turn((), (), (), (), "length"), Reply(""), done=False)


class _ChoicesBody(RequestBody):
    harmless = RequestBody.harmless | {"prediction"}
    neutral = RequestBody.neutral | {
        "logit_bias": {},
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "best_of": 1,
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stops = []
    stream_options: Json = {}
    echo: bool = False
    return_token_ids: bool = False

    def _choices(self, **own: Any) -> CompletionRequest:
        return self._request(max_tokens=self.max_completion_tokens or self.max_tokens, n=self.n, stop=self.stop, **own)


class TextBody(_ChoicesBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)

    def request(self) -> CompletionRequest:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"A request can have at most {MAX_CHOICES} choices.")
        if self.echo and self.logprobs is not None:
            raise InputError("echo cannot go with logprobs: a prompt's own log-probabilities are not computed.")
        return self._choices(prompts=prompts, alternatives=self.logprobs)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # A template may read any key, as it can in a data file's messages.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[_Text | _Image, Field(discriminator="type")]] | None = None
    tool_calls: Many[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class _Function(BaseModel):
    name: str


class _Named(BaseModel):
    type: Literal["function"]
    function: _Function


class _JsonSchema(BaseModel):
    json_schema: Json = Field({}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def output_schema(self) -> Json:
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise InputError("response_format needs a `json_schema`, with its `schema`.")
        return self.json_schema.json_schema


class ChatBody(_ChoicesBody):
    messages: Many[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[Json] = []  # As they came, since the template prints them.
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    verbosity: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def request(self) -> CompletionRequest:
        for tool in self.tools:
            _Named.model_validate(tool)
        if self.echo and self.messages[-1].role == "assistant":  # After any other role, there is nothing to echo.
            raise InputError("echo is not supported after an assistant's message, which is not continued.")
        choice = self.tool_choice
        return self._choices(
            messages=[message.model_dump() for message in self.messages],
            hints={"verbosity": self.verbosity},
            tools=self.tools,
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            output_schema=self.response_format.output_schema() if self.response_format else None,
            effort=self.reasoning_effort,
            alternatives=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )


@dataclass
class ChoicesBuilder(ResponseBuilder[_ChoicesBody]):
    _sent: dict[int, ChoiceProgress] = field(default_factory=dict)
    _created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, choices: Sequence[ChoiceProgress]) -> Json:
        """Or, in a stream, a chunk of what is new."""
        chat, stream = bool(self.request.messages), self.body.stream
        kind = ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion"
        name = f"{'chatcmpl' if chat else 'cmpl'}-{self.name}"
        response: Json = {"id": name, "object": kind, "created": self._created, "model": self.model}
        if chat and self.body.return_token_ids and not self._sent:
            response["prompt_token_ids"] = list(with_placeholders(choices[0].turn.context))
        response["choices"] = [self._choice(choice, self._sent.get(choice.index, _NOTHING)) for choice in choices]
        self._sent |= {choice.index: choice for choice in choices}
        return response if choices and stream else response | {"usage": self._usage()}

    def events(self, progress: ChoiceProgress) -> Iterator[Json]:
        """Clients expect a choice's first chunk to hold its role alone."""
        if self.request.messages and progress.index not in self._sent:
            unsampled = replace(_NOTHING.turn, context=progress.turn.context)
            yield self.whole([replace(_NOTHING, index=progress.index, turn=unsampled)])
        yield self.whole([progress])

    def encoded(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def ending(self, failure: Refusal | None) -> str:
        done = "data: [DONE]\n\n"
        if failure:
            return self.encoded(failure.for_openai()) + done
        return self.encoded(self.whole([])) + done if self.body.stream_options.get("include_usage") else done

    def _choice(self, now: ChoiceProgress, before: ChoiceProgress) -> Json:
        ending = "length" if now.turn.finish_reason == "length" else "stop"
        reason = "tool_calls" if now.reply.calls else ending
        choice: Json = {"index": now.index, "finish_reason": reason if now.done else None, "logprobs": None}
        if self.request.alternatives is not None:
            choice["logprobs"] = self._logprobs(now.turn, len(before.turn.ids))
        if self.body.return_token_ids:
            choice["token_ids"] = now.turn.ids[len(before.turn.ids) :]
        content = now.reply.content[len(before.reply.content) :]
        if not self.request.messages:
            if before is _NOTHING and self.body.return_token_ids:
                choice["prompt_token_ids"] = now.turn.context
            return choice | {"text": self._echo(now.index) + content if before is _NOTHING else content}
        message: Json = {"role": "assistant"} if before is _NOTHING else {}
        message["content"] = content or (None if now.reply.calls else "")
        if reasoning := now.reply.reasoning[len(before.reply.reasoning) :]:
            message["reasoning_content"] = reasoning
        if now.reply.calls:
            message["tool_calls"] = [
                ({"index": index} if self.body.stream else {})
                | tool_call(new_call_id(), call.name, json.dumps(call.arguments, ensure_ascii=False))
                for index, call in enumerate(self._calls(now.reply))
            ]
        choice |= {"malformed_tool_call": True} if now.reply.malformed else {}
        return choice | {"delta" if self.body.stream else "message": message}

    def _echo(self, index: int) -> str:
        prompt = self.request.prompts[index // self.request.n] if self.body.echo else ""
        return prompt if isinstance(prompt, str) else self.codec.verbatim(prompt)

    def _logprobs(self, turn: Turn, start: int) -> Json:
        if self.request.messages:
            return {"content": self._token_logprobs(turn, start)}
        rows = self._token_logprobs(turn, start)
        texts = [row["token"] for row in rows]
        offsets = itertools.accumulate(map(len, texts), initial=len(self.codec.verbatim(turn.ids[:start])))
        return {
            "tokens": texts,
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [{other["token"]: other["logprob"] for other in row["top_logprobs"]} for row in rows],
            "text_offset": list(offsets)[:-1],
        }

    def _usage(self) -> Json:
        prompt = sum(len(it.turn.context) for it in self._sent.values() if it.index % self.request.n == 0)
        completion = sum(len(it.turn.ids) for it in self._sent.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
