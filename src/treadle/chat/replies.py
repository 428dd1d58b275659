"""The one reader of replies, for rewards, records and the gateway: reasoning, text and tool calls.

transformers' response parser finds the regions, by a format from `formats`. The text comes from
`ChatTokenizer.spelling`, so a control token that the model only spelt out is no delimiter.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.chat.control import MARK, unmarked
from treadle.chat.formats import THINK, Fields, ReplyFormat
from treadle.chat.messages import Tools, normal_tool

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CHUNK = 512  # Characters fed at once. At each delimiter the parser searches all that it has been fed.
_JSON_TYPES = ["number", "boolean", "null", "object", "array"]
_DEFINITIONS = ("$defs", "definitions")
_BETWEEN_CALLS = re.compile(r"[;\s]*")
_UNREADABLE = (ValueError, LookupError, TypeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    malformed: bool = False  # It tried to call a tool, and `content` has the attempt.


@dataclass(frozen=True)
class Completion:
    """A turn as rewards and records have it."""

    text: str  # With no special tokens. Reasoning that they marked is in `<think>` tags.
    reply: str  # What follows the reasoning.


@dataclass(frozen=True)
class ReplyReader:
    format: ReplyFormat | None  # With none, only stop strings are looked for.
    prompt: str = ""
    prefill: str = ""  # The end of the prompt, if that is the start of the reply.
    stop: Sequence[str] = ()
    tools: Tools = ()  # Without any, a call is just text.
    delimiters: Sequence[str] = ()  # The format's special tokens, which are no part of any text.

    def whole(self, text: str) -> Reply:
        text = _first(text, _before_stop(unmarked(text), self.stop))
        if self.format is None:
            return Reply(self._plain(text))
        fields = {name: it for name, it in self.format.fields.items() if name != "tool_calls"}
        try:
            return self._reply(self._events(text, self.format.fields if self.tools else fields, ended=True))
        except _UNREADABLE:
            return replace(self._reply(self._events(text, _as_text(fields), ended=True)), malformed=bool(self.tools))

    def so_far(self, text: str) -> Reply:
        """Parse unfinished text, for streaming: only what `whole` is sure to start with, however it goes on."""
        text = text.rstrip("\ufffd")  # It may be the first bytes of a character.
        plain = unmarked(text)
        text = _first(text, min(_before_stop(plain, self.stop), _before_unfinished(plain, self.stop)))
        if self.format is None:
            return Reply(self._plain(text).rstrip())
        fields = {name: it for name, it in self.format.fields.items() if self.tools or name != "tool_calls"}
        events = []
        for event in self._events(text, _as_text(fields), ended=False):
            if event["field"] == "tool_calls":
                break
            events.append(event)
        reply = self._reply(events)
        return Reply(reply.content.rstrip(), reply.reasoning)

    def completion(self, text: str) -> Completion:
        reply = self.whole(text)
        if any(token in text.removesuffix(token) for token in self.delimiters):
            closing = THINK[1] if reply.content else ""
            text = THINK[0] + reply.reasoning + closing + reply.content if reply.reasoning else reply.content
        else:
            text = self._plain(text)
        # Tags that are out of place count too, so that no reward is ever earned by thinking aloud.
        answer = reply.content.rpartition(THINK[1])[2]
        unfinished = THINK[0] in answer or (opens_reasoning(self.prompt, self.prefill) and THINK[1] not in text)
        return Completion(text, "" if unfinished else answer.strip())

    def _events(self, text: str, fields: Fields, ended: bool) -> Iterator[dict[str, Any]]:
        from transformers.utils.chat_parsing import ResponseParser  # A reward's process never needs it.

        assert self.format
        anchor, tags = self.format.anchor, self.format.tags
        if anchor:
            prefix = self.prompt if re.search(anchor, self.prompt) else ""
        else:
            prefix = next((it[0] for it in (tags, THINK) if opens_reasoning(self.prompt, self.prefill, it)), "")
        bare_values = fields.get("tool_calls", {}).get("content") == "xml-inline"
        template = {"start_anchor_pattern": anchor or "(?!)", "fields": dict(fields)}
        parser = ResponseParser(template, prefix, tools=list(map(_typed, self.tools)) if bare_values else None)
        for start in range(0, len(text), _CHUNK):
            yield from parser.feed(text[start : start + _CHUNK])
        if ended:
            yield from parser.finalize()[1]

    def _reply(self, events: Iterable[dict[str, Any]]) -> Reply:
        content: list[str] = []
        reasoning: list[str] = []
        calls: list[ToolCall] = []
        reasoned_first = False
        for event in events:
            kind, field = event["type"], event["field"]
            if field in _REASONING:
                reasoning.append(event.get("text", "\n"))
                reasoned_first |= not content
            elif (kind, field) == ("region_chunk", "content"):
                content.append(event["text"])
            elif (kind, field) == ("region_close", "tool_calls"):
                calls += _calls(event["value"])
        text = self._plain("".join(content))
        text = text.lstrip() if reasoned_first else text
        return Reply(text.rstrip() if calls else text, self._plain("".join(reasoning)).strip(), tuple(calls))

    def _plain(self, text: str) -> str:
        for token in self.delimiters:
            text = text.replace(token, "")
        return unmarked(text)


def opens_reasoning(prompt: str, prefill: str = "", tags: tuple[str, str] = THINK) -> bool:
    """Whether the model starts inside its reasoning, which the template or a prefill has opened."""
    _, opened, rest = prompt.rpartition(tags[0])
    return bool(opened) and tags[1] not in rest and prefill.rstrip().endswith(rest.strip())


def _first(text: str, length: int) -> str:
    """That many characters, not counting marks."""
    kept = []
    for piece in text.split(MARK):
        kept.append(piece[:length])
        length -= len(piece)
        if length <= 0:
            break
    return MARK.join(kept)


def _before_stop(text: str, stops: Sequence[str]) -> int:
    return min((text.index(stop) for stop in stops if stop in text), default=len(text))


def _before_unfinished(text: str, stops: Sequence[str]) -> int:
    """The length of the text, less an end that may become a stop string."""
    ends = [length for stop in stops for length in range(1, len(stop)) if text.endswith(stop[:length])]
    return len(text) - max(ends, default=0)


def _as_text(fields: Fields) -> Fields:
    """The same regions, with nothing in them parsed, so that nothing can fail."""
    bounds = ("open", "open_pattern", "close", "close_pattern")
    return {
        name: {key: field[key] for key in bounds if key in field} | {"transform": "{content}"}
        for name, field in fields.items()
    }


def _typed(tool: dict[str, Any]) -> dict[str, Any]:
    """A value that is bare text follows its schema's type. Where that names none, it is JSON."""
    function = normal_tool(tool)["function"]
    parameters = dict(function.get("parameters") or {})
    defined = {f"#/{key}/{name}": it for key in _DEFINITIONS for name, it in dict(parameters.get(key, {})).items()}

    def resolved(schema: Any) -> dict[str, Any]:
        return dict(defined.get(schema.get("$ref", ""), schema)) if isinstance(schema, dict) else {}

    typed = {}
    for name, given in dict(parameters.get("properties", {})).items():
        schema = resolved(given)
        choices = [resolved(it) for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key, ())]
        typed[name] = {"anyOf": [_with_type(it) for it in ([schema] if "type" in schema else choices or [schema])]}
    return {"name": function["name"], "parameters": {"properties": typed}}


def _with_type(schema: dict[str, Any]) -> dict[str, Any]:
    values = schema.get("enum") or [schema.get("const")]
    kind = "string" if all(isinstance(value, str) for value in values) else _JSON_TYPES
    return {"type": schema.get("type", kind), "nullable": schema.get("nullable")}


def _calls(value: Any) -> list[ToolCall]:
    if isinstance(value, dict):
        return [_call(value.get("function", value))]
    if not all(isinstance(part, str) for part in value):
        return [call for part in value for call in _calls(part)]
    text, calls, at = "".join(value).strip(), list[ToolCall](), 0
    while at < len(text) or not calls:
        found, at = json.JSONDecoder(strict=False).raw_decode(text, at)  # Models write newlines inside strings.
        calls.append(_call(found))
        at = _BETWEEN_CALLS.match(text, at).end()  # type: ignore[union-attr]
    return calls


def _call(value: Any) -> ToolCall:
    name = value["name"]
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("A call has a name and an object of arguments.")
    text = unmarked(json.dumps([name, arguments], ensure_ascii=False, allow_nan=False))
    return ToolCall(*json.loads(text.encode()))  # Half a surrogate pair could not be sent on, and fails here.
