"""What a completion's text says: its thinking, its tool calls in one of the common formats, and its final answer."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Tools = Sequence[dict[str, Any]]  # As OpenAI's API has them.
_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>(.*?)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# How a call starts, and how one to a given tool does.
OPENINGS = {
    "hermes": ("<tool_call>\n", '<tool_call>\n{"name": "NAME", "arguments":'),
    "qwen_xml": ("<tool_call>\n", "<tool_call>\n<function=NAME>\n"),
    "llama3": ('{"name": "', '{"name": "NAME", "parameters":'),
}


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


def format_of(template: str) -> str | None:
    """The tool-call format of a chat template. One with no support for tools gets Hermes's."""
    if "<function=" in template:
        return "qwen_xml"
    if "<tool_call>" in template or "tools" not in template:
        return "hermes"
    return "llama3" if "ipython" in template else None


@dataclass(frozen=True)
class ReplyParser:
    thinking: bool = False  # Whether the prompt has already opened a block of it.
    stop: Sequence[str] = ()
    tools: Tools = ()
    format: str | None = None
    verbatim: bool = False  # Only stop strings are looked for.

    def whole(self, text: str) -> Reply:
        reasoning, content = self._parts(self._before_stop(text))
        if not self.tools:
            return Reply(content, reasoning)
        try:
            calls, rest = self._llama(content) if self.format == "llama3" else self._blocks(content)
        except (ValueError, LookupError, TypeError, RecursionError):
            return Reply(content, reasoning, malformed=True)
        return Reply(rest.rstrip() if calls else content, reasoning, calls)

    def so_far(self, text: str) -> Reply:
        """Parse unfinished text, for streaming: only what `whole` is sure to start with, however it goes on."""
        text = self._before_stop(text).rstrip("\ufffd")  # It may be the first bytes of a character.
        marks = [*self.stop, *(() if self.verbatim else ("<think>", "</think>", "<tool_call>"))]
        while (shorter := _without_unfinished(text, marks)) != text:
            text = shorter
        reasoning, content = self._parts(text)
        if self.tools and self.format == "llama3":
            content = "" if content.lstrip().startswith("{") else content
        elif self.tools:
            content = content.partition("<tool_call>")[0]
        return Reply(content.rstrip(), reasoning)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def _parts(self, text: str) -> tuple[str, str]:
        if self.verbatim or not (self.thinking or text.lstrip().startswith("<think>")):
            return "", text
        reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
        return reasoning.strip(), content.lstrip()

    def _blocks(self, content: str) -> tuple[tuple[ToolCall, ...], str]:
        read = self._xml if self.format == "qwen_xml" else lambda block: _call(json.loads(block, strict=False))
        return tuple(map(read, _BLOCK.findall(content))), _BLOCK.sub("", content)

    def _xml(self, block: str) -> ToolCall:
        """Values are bare text, so the tool's schema says which are JSON."""
        if not (found := _FUNCTION.fullmatch(block)):
            raise ValueError("This is no function.")
        schema: dict[str, Any] = next(
            (tool["function"] for tool in self.tools if tool["function"]["name"] == found[1]), {}
        )
        kinds = (schema.get("parameters") or {}).get("properties", {})
        arguments: dict[str, Any] = dict(_PARAMETER.findall(found[2]))
        for name, text in arguments.items():
            if name in kinds and kinds[name].get("type") != "string":
                with contextlib.suppress(ValueError):
                    arguments[name] = json.loads(text)
        return ToolCall(found[1], arguments)

    def _llama(self, content: str) -> tuple[tuple[ToolCall, ...], str]:
        calls, rest = [], content.strip()
        if not re.match(r'\{\s*"(name|type)"', rest):
            return (), content
        while rest:
            value, end = json.JSONDecoder(strict=False).raw_decode(rest)
            calls.append(_call(value))
            rest = rest[end:].lstrip("; \n")
        return tuple(calls), ""


def _call(value: Any) -> ToolCall:
    name = value["name"]
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("A call has a name and an object of arguments.")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # Half a surrogate pair could not be sent on.
    return ToolCall(name, arguments)


def _without_unfinished(text: str, marks: Sequence[str]) -> str:
    ends = [length for mark in marks for length in range(1, len(mark)) if text.endswith(mark[:length])]
    return text[: len(text) - max(ends, default=0)]


ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")


def untagged(text: str) -> str:
    """The content of the last `<answer>` tags, or the whole text if it has none."""
    tagged = ANSWER_TAGS.findall(text)
    return tagged[-1].strip() if tagged else text


def last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        bare = re.findall(r"\\boxed +([^\s$]+)\$", text)
        return bare[-1] if bare else None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()]
    return ""  # It was cut off.
