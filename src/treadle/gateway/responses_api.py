"""OpenAI's `/v1/responses`. Nothing is stored, so each request has its whole conversation."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from treadle.errors import InputError
from treadle.gateway.bodies import Json, Many, RequestBody, function_tool, image_part, text_as_part, tool_call
from treadle.gateway.builders import BlockBuilder, ReplyBlock
from treadle.gateway.completions import ChoiceProgress
from treadle.gateway.refusals import Refusal
from treadle.gateway.request import CompletionRequest, Effort
from treadle.records import Message

_STATELESS = "The gateway stores no responses: send the whole conversation as `input`."


class _InputText(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class _InputImage(BaseModel):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return image_part(self.image_url)


_Parts = Annotated[Many[Annotated[_InputText | _InputImage, Field(discriminator="type")]], text_as_part("input_text")]


class _MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def message(self) -> Message:
        return {"role": self.role, "content": [it.part() for it in self.content]}


class _ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Many[_InputText] | None = None
    summary: Many[_InputText] = []

    def message(self) -> Message:
        text = "".join(it.text for it in self.content or self.summary)
        return {"role": "assistant", "reasoning_content": text or None}


class _CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Message:
        return {"role": "assistant", "tool_calls": [tool_call(self.call_id, self.name, self.arguments)]}


class _OutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: _Parts

    def message(self) -> Message:
        return {"role": "tool", "content": [it.part() for it in self.output], "tool_call_id": self.call_id}


def _typed_item(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        raise ValueError(_STATELESS.removesuffix("."))
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _OutputItem, Field(discriminator="type"), BeforeValidator(_typed_item)
]
_Items = Annotated[
    Many[_Item], BeforeValidator(lambda it: [{"role": "user", "content": it}] if isinstance(it, str) else it)
]


class _FunctionTool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _FunctionChoice(BaseModel):
    type: Literal["function"]
    name: str


class _TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(None, alias="schema")

    def output_schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise InputError("text.format needs a `schema`.")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema}[self.type]


class _TextOptions(BaseModel):
    format: _TextFormat | None = None
    verbosity: str | None = None


class _ReasoningOptions(BaseModel):
    effort: Effort | None = None


class ResponsesBody(RequestBody):
    # `max_tool_calls` limits only hosted tools. With any `truncation`, a prompt that is too long is refused.
    harmless = RequestBody.harmless | {"stream_options", "max_tool_calls", "truncation"}
    neutral = RequestBody.neutral | {"background": False, "context_management": []}

    input: _Items = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[_FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | _FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=20)
    previous_response_id: Any = None
    conversation: Any = None

    def request(self) -> CompletionRequest:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                raise InputError(f"{name} is not supported. {_STATELESS}")
        choice = self.tool_choice
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self._request(
            self._messages(),
            hints={"verbosity": self.text.verbosity},
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls,
            output_schema=self.text.format.output_schema() if self.text.format else None,
            effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
            alternatives=self.top_logprobs if wants_logprobs else None,
        )

    def _messages(self) -> list[Message]:
        """A reply's reasoning, text and calls are items of their own, and become one message again."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for message in (item.message() for item in self.input):
            last = messages[-1] if messages else {}
            if not message["role"] == last.get("role") == "assistant":
                messages.append(message)
            elif "tool_calls" in message:
                last.setdefault("tool_calls", []).extend(message["tool_calls"])
            elif message.keys() & last.keys() == {"role"}:
                last.update(message)
            else:
                messages.append(message)
        if not messages:
            raise InputError("input is empty.")
        return messages


_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


@dataclass
class ResponsesBuilder(BlockBuilder[ResponsesBody]):
    _sent: int = 0
    _created: int = field(default_factory=lambda: int(time.time()))

    def events(self, progress: ChoiceProgress) -> Iterator[Json]:
        if not self._sent:
            yield {"type": "response.created", "response": self._unfinished()}
            yield {"type": "response.in_progress", "response": self._unfinished()}
        yield from self._block_events(progress)
        if progress.done:
            response = self._response(progress)
            yield {"type": f"response.{response['status']}", "response": response}

    def encoded(self, event: Json) -> str:
        self._sent += 1
        return super().encoded(event | {"sequence_number": self._sent - 1})

    def ending(self, failure: Refusal | None) -> str:
        if failure is None:
            return ""
        # The event has its fields at the top, and it is the nested `error` that makes OpenAI's client raise.
        return self.encoded(failure.for_openai()["error"] | failure.for_openai() | {"type": "error"})

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, None)}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": self._part(block, None)}

    def _delta(self, block: ReplyBlock, text: str) -> Json:
        event = {"type": f"{_EVENTS[block.kind]}.delta", **self._place(block), "delta": text}
        return event | {"logprobs": []} if block.kind == "text" else event

    def _closed(self, block: ReplyBlock, progress: ChoiceProgress) -> Iterator[Json]:
        done = {"type": f"{_EVENTS[block.kind]}.done", **self._place(block)}
        item = self._item(block, progress)
        if block.kind == "call":
            yield done | {"name": block.tool, "arguments": block.text}
        else:
            (part,) = item["content"]
            yield done | {key: part[key] for key in ("text", "logprobs") if key in part}
            yield {"type": "response.content_part.done", **self._place(block), "part": part}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _place(self, block: ReplyBlock) -> Json:
        place = {"item_id": f"{_ID_PREFIXES[block.kind]}_{self.name}{block.index}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: ReplyBlock, progress: ChoiceProgress | None) -> Json:
        """With no `progress`, it has only just been opened."""
        item: Json = {"id": self._place(block)["item_id"], "status": "completed" if progress else "in_progress"}
        if block.kind == "call":
            return item | {"type": "function_call", "call_id": block.id, "name": block.tool, "arguments": block.text}
        item["content"] = [self._part(block, progress)] if progress else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        if progress and _was_cut(progress):
            item["status"] = "incomplete"
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: ReplyBlock, progress: ChoiceProgress | None) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        rows = self._token_logprobs(progress.turn) if progress and self.request.alternatives is not None else []
        for token in (it for row in rows for it in (row, *row["top_logprobs"])):
            token["bytes"] = token["bytes"] or []  # Here it cannot be null.
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": rows}

    def _unfinished(self) -> Json:
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p"}
        repeated |= {"tools", "tool_choice", "parallel_tool_calls"}
        return self.body.model_dump(mode="json", include=repeated) | {
            "id": f"resp_{self.name}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress",
            "store": False,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _response(self, last: ChoiceProgress) -> Json:
        prompt, sampled = len(last.turn.context), len(last.turn.ids)
        # The Agents SDK raises on an incomplete response. A limit that is the run's, not its own, must not fail it.
        incomplete = _was_cut(last) and (not self.in_episode or sampled == self.request.max_tokens)
        reasoning = min(len(self.codec.continuation(last.reply.reasoning)), sampled) if last.reply.reasoning else 0
        response = self._unfinished() | {
            "status": "incomplete" if incomplete else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if _was_cut(last) else None,
            "output": [self._item(block, last) for block in self.blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + sampled,
            },
        }
        return response | {"malformed_tool_call": True} if last.reply.malformed else response


def _was_cut(progress: ChoiceProgress) -> bool:
    return progress.done and progress.turn.finish_reason == "length" and not progress.reply.calls
