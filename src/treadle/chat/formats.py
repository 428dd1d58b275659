"""How each family of models marks reasoning and tool calls, as the fields of transformers' response templates."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Fields = Mapping[str, Mapping[str, Any]]
THINK = ("<think>", "</think>")
_OTHER_TAGS = (
    ("<|channel>thought", "<channel|>"),  # Gemma 4.
    ("[THINK]", "[/THINK]"),  # Mistral.
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command.
    ("<seed:think>", "</seed:think>"),
)


@dataclass(frozen=True)
class CallFormat:
    field: Mapping[str, Any]  # Each match gives a name and arguments, or else JSON text that holds them.
    any_tool: str  # How a call starts,
    named: str  # and how one to the tool NAME does.


_RECIPIENT = r" to=functions\.(?P<name>[^\s<]+)"
_CHANNEL = r"<\|channel\|>(?:analysis|commentary)"
_HEADER_END = r"[^<]{0,64}(?:<\|constrain\|>[^<]{0,64})?<\|message\|>"
CALL_FORMATS = {
    "hermes": CallFormat(
        {"open": "<tool_call>", "close": "</tool_call>"},
        "<tool_call>\n",
        '<tool_call>\n{"name": "NAME", "arguments":',
    ),
    "qwen_xml": CallFormat(
        {
            "open_pattern": r"<tool_call>(?:\s*+<function=(?P<name>[^>\s]{1,256})>)?",
            "close_pattern": r"(?P<ended></function>)\s*+(?:</tool_call>|\Z)|</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\s]{1,256})>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"
            },
            # A call that was cut off has no `ended`, and so cannot be read.
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}, "ended": "{ended}"},
        },
        "<tool_call>\n",
        "<tool_call>\n<function=NAME>\n",
    ),
    "llama3": CallFormat(
        {
            "open_pattern": r'(?:\A|(?<=</think>))\s*+\{\s*+"(?P<key>name|type)"',
            "transform": ['{"', "{key}", '"', "{content}"],
        },
        '{"name": "',
        '{"name": "NAME", "parameters":',
    ),
    "harmony": CallFormat(
        {
            "open_pattern": f"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT}){_HEADER_END}",
            "close": ["<|call|>", "<|end|>"],
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "<|channel|>commentary to=functions.",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    ),
}
_HARMONY: Fields = {
    "reasoning_content": {"open_pattern": _CHANNEL + r"<\|message\|>", "close": "<|end|>"},
    "content": {"close_pattern": r"<\|start\|>assistant|<\|(?:end|return)\|>|<\|channel\|>final" + _HEADER_END},
}


@dataclass(frozen=True)
class ReplyFormat:
    fields: Fields
    tags: tuple[str, str] = THINK  # Around reasoning. A prompt may end with the first.
    calls: CallFormat | None = None  # For starting a call in the model's place.
    anchor: str | None = None  # A pattern for where in the prompt a reply starts, if `fields` read from there.

    def mentions(self, token: str) -> bool:
        return token in json.dumps(self.fields, ensure_ascii=False).replace("\\", "")


def format_of(template: str, tokens: str = "", calls: str = "auto", own: Any = None) -> ReplyFormat:
    """By a model's chat template and added tokens, unless its tokenizer has a response template of its `own`."""
    if own and calls == "auto":
        literals = own.get("start_anchor", ())
        anchors = map(re.escape, [literals] if isinstance(literals, str) else literals)
        return ReplyFormat(own["fields"], anchor=own.get("start_anchor_pattern") or "|".join(anchors))
    known = template + tokens
    tags = next((pair for pair in _OTHER_TAGS if pair[1] in known), THINK)
    reasoning = {"open_pattern": rf"\A\s*+(?:<think>|{re.escape(tags[0])})", "close": [THINK[1], tags[1]]}
    fields: Fields = _HARMONY if "<|channel|>" in known else {"reasoning_content": reasoning, "content": {}}
    call = CALL_FORMATS.get(_call_format(template, known) if calls == "auto" else calls)
    return ReplyFormat({**fields, "tool_calls": call.field} if call else fields, tags, call)


def _call_format(template: str, known: str) -> str:
    """A template with no support for tools gets Hermes's."""
    if "<function=" in template:
        return "qwen_xml"
    if "<tool_call>" in template or "tools" not in template:
        return "hermes"
    if "<|channel|>" in known:
        return "harmony"
    return "llama3" if "ipython" in template else "unknown"
