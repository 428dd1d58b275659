"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from treadle.errors import InputError
from treadle.gateway.bodies import (
    MAX_MESSAGES,
    Json,
    Many,
    RequestBody,
    Stops,
    function_tool,
    image_part,
    text_as_part,
    tool_call,
)
from treadle.gateway.builders import BlockBuilder, ReplyBlock
from treadle.gateway.completions import ChoiceProgress
from treadle.gateway.refusals import Refusal
from treadle.gateway.request import CompletionRequest, Effort
from treadle.records import Message


class _TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class _ImageSource(BaseModel):
    type: Literal["base64", "url"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"] = "image/png"
    data: str = ""
    url: str = ""


class _ImageBlock(BaseModel):
    type: Literal["image"]
    source: _ImageSource

    def part(self) -> Json:
        source = self.source
        return image_part(source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}")


class _ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Many[Annotated[_TextBlock | _ImageBlock, Field(discriminator="type")]], text_as_part("text")
    ] = []
    is_error: bool | None = None

    def message(self) -> Message:
        content = [block.part() for block in self.content]
        return {"role": "tool", "content": content, "tool_call_id": self.tool_use_id, "is_error": self.is_error or None}


_AnyBlock = Annotated[_TextBlock | _ImageBlock | _ThinkingBlock | _ToolUse | _ToolResult, Field(discriminator="type")]


class _BlockMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[_AnyBlock], text_as_part("text")]

    def messages(self) -> list[Message]:
        """Each tool's result is a message of its own, before whatever else the user says."""
        parts = [block.part() for block in self.content if isinstance(block, _TextBlock | _ImageBlock)]
        results = [block.message() for block in self.content if isinstance(block, _ToolResult)]
        calls = [tool_call(block.id, block.name, block.input) for block in self.content if isinstance(block, _ToolUse)]
        thinking = "".join(block.thinking for block in self.content if isinstance(block, _ThinkingBlock))
        if (results and self.role != "user") or ((calls or thinking) and self.role != "assistant"):
            raise InputError("Only a user's message can hold a tool_result, and an assistant's a tool_use or thinking.")
        own = {"role": self.role, "content": parts, "reasoning_content": thinking or None, "tool_calls": calls}
        return [*results, own] if parts or not results else results


class _CustomTool(BaseModel):
    type: Literal["custom"] | None = None  # The others are Anthropic's own, which only its models know.
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class _OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    effort: Effort | None = None
    format: _OutputFormat | None = None


class CountBody(RequestBody):
    """For counting a prompt's tokens."""

    harmless = RequestBody.harmless | {"cache_control", "inference_geo", "speed", "diagnostics"}
    neutral = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    messages: Many[_BlockMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Many[_TextBlock], text_as_part("text")] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    tools: Many[_CustomTool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # The earlier name of `output_config.format`.

    def request(self) -> CompletionRequest:
        system = "".join(block.text for block in self.system)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [message for given in self.messages for message in given.messages()]
        choice, thinking = self.tool_choice, self.thinking
        forced = choice.type in ("any", "tool")
        output = self.output_config.format or self.output_format
        last = self.messages[-1]
        continues = last.role == "assistant"
        if continues and (forced or output or not all(isinstance(block, _TextBlock) for block in last.content)):
            raise InputError(
                "A last message of the assistant's is continued, so it must be text, with no forced tool or format."
            )
        disabled = thinking is not None and thinking.type == "disabled"
        return self._request(
            messages,
            hints={"enable_thinking": not disabled, "thinking_budget": thinking.budget_tokens} if thinking else {},
            continues=continues,
            tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice="required" if forced else choice.type,
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            output_schema=output.json_schema if output else None,
            effort="none" if disabled else self.output_config.effort,
            max_tokens=self.max_tokens,
            must_fit=False,  # Clients have to give one, so they give a large one.
            stop=self.stop_sequences,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass
class MessagesBuilder(BlockBuilder[MessagesBody]):
    _started: bool = False

    def events(self, progress: ChoiceProgress) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._unfinished(progress)}
        yield from self._block_events(progress)
        if progress.done:
            yield {"type": "message_delta", "delta": self._stopped(progress), "usage": _usage(progress)}
            yield {"type": "message_stop"}

    def ending(self, failure: Refusal | None) -> str:
        return self.encoded(failure.for_anthropic()) if failure else ""

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _delta(self, block: ReplyBlock, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _closed(self, block: ReplyBlock, progress: ChoiceProgress) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _unfinished(self, progress: ChoiceProgress) -> Json:
        head = {"id": f"msg_{self.name}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(progress)}

    def _response(self, last: ChoiceProgress) -> Json:
        return self._unfinished(last) | {"content": list(map(_content, self.blocks))} | self._stopped(last)

    def _stopped(self, last: ChoiceProgress) -> Json:
        text = self.codec.verbatim(last.turn.ids) if self.request.stop else ""
        stop = min((it for it in self.request.stop if it in text), key=text.index, default=None)
        if last.reply.calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = "stop_sequence" if stop else "max_tokens" if last.turn.finish_reason == "length" else "end_turn"
        stopped: Json = {"stop_reason": reason, "stop_sequence": stop}
        return stopped | {"malformed_tool_call": True} if last.reply.malformed else stopped


def _content(block: ReplyBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.tool, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _usage(progress: ChoiceProgress) -> Json:
    return {"input_tokens": len(progress.turn.context), "output_tokens": len(progress.turn.ids)}
