"""How each family of models marks reasoning and tool calls, as the fields of transformers' response templates."""

import json
import re
from collections.abc import Mapping, Sequence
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
    example: str = ""  # A whole call, for a family whose template writes calls but never describes the tools.
    id_prefix: str = ""  # How a call's id starts, for a template that writes the id in the place of the NAME.


_RECIPIENT = r" to=functions\.(?P<name>[^\s<]+)"
_CHANNEL = r"<\|channel\|>(?:analysis|commentary)"
_HEADER_END = r"[^<]{0,64}(?:<\|constrain\|>[^<]{0,64})?<\|message\|>"
# After a pattern with an optional end. The parser then waits for more text, where it would take the shorter match.
_AHEAD = r"(?=(?P<ahead>.{0,300}))"
_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_ENDED_CALL = {**_CALL, "ended": "{ended}"}  # A call that was cut off has no `ended`, and so cannot be read.
_DSML = "\uff5cDSML\uff5c"


def _deepseek(words: str) -> str:
    return "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"


def _in_section(tokens: Sequence[str], header: str, footer: str = "") -> dict[str, Any]:
    """Calls with JSON arguments. The tokens begin the section, begin a call, end a call and end the section."""
    section, call, call_end, section_end = map(re.escape, tokens)
    return {
        "open_pattern": rf"(?:{section}\s*+(?:{call})?|{call})(?:\s*+{header})?{_AHEAD}",
        "close_pattern": rf"{footer}{call_end}(?:\s*+{section_end})?{_AHEAD}",
        "transform": _CALL,
    }


_DEEPSEEK = [_deepseek(words) for words in ("calls begin", "call begin", "call end", "calls end")]
_DEEPSEEK_START, _DEEPSEEK_END, _SEPARATOR = "".join(_DEEPSEEK[:2]), "".join(_DEEPSEEK[2:]), _deepseek("sep")
_KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"]
CALL_FORMATS = {
    "hermes": CallFormat(
        {"open": "<tool_call>", "close": "</tool_call>"},
        "<tool_call>\n",
        '<tool_call>\n{"name": "NAME", "arguments":',
    ),
    "qwen_xml": CallFormat(
        {
            "open_pattern": r"<tool_call>(?:\s*+<function=(?P<name>[^>\s]{1,256})>)?" + _AHEAD,
            "close_pattern": r"(?P<ended></function>)\s*+(?:</tool_call>|\Z)|</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\s]{1,256})>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"
            },
            "transform": _ENDED_CALL,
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
            "transform": _CALL,
        },
        "<|channel|>commentary to=functions.",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    ),
    "glm": CallFormat(
        {
            "open_pattern": r"<tool_call>(?:\s*+(?P<name>[^\s<]{1,256}+)(?=\s*+(?:<arg_key>|</tool_call>)))?" + _AHEAD,
            "close_pattern": "(?P<ended></tool_call>)",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>[^<]{1,256})</arg_key>\s*+"
                r"<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"
            },
            "transform": _ENDED_CALL,
        },
        "<tool_call>",
        "<tool_call>NAME",
    ),
    "mistral": CallFormat(
        {
            "open_pattern": r"\[TOOL_CALLS](?:\s*+(?P<name>[^\s\[]{1,256})(?:\[CALL_ID]\w{0,32})?\[ARGS])?" + _AHEAD,
            "close_pattern": r"(?=\[TOOL_CALLS])",
            "transform": _CALL,
        },
        "[TOOL_CALLS]",
        "[TOOL_CALLS]NAME[ARGS]",
    ),
    "mistral_json": CallFormat(
        {"open": "[TOOL_CALLS]", "content": "json"},
        '[TOOL_CALLS][{"name": "',
        '[TOOL_CALLS][{"name": "NAME", "arguments":',
    ),
    "gemma4": CallFormat(
        {
            "open_pattern": r"<\|tool_call>(?:call:(?P<name>[^\s{<]{1,256}+))?" + _AHEAD,
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _CALL,
        },
        "<|tool_call>call:",
        "<|tool_call>call:NAME{",
    ),
    "deepseek_v3": CallFormat(
        _in_section(_DEEPSEEK, rf"function{_SEPARATOR}(?P<name>[^\s<]{{1,256}})\n```json", "```"),
        f"{_DEEPSEEK_START}function{_SEPARATOR}",
        f"{_DEEPSEEK_START}function{_SEPARATOR}NAME\n```json\n",
        example=f"{_DEEPSEEK_START}function{_SEPARATOR}its name\n```json\n{{...}}\n```{_DEEPSEEK_END}",
    ),
    "deepseek_v3_1": CallFormat(
        _in_section(_DEEPSEEK, rf"(?P<name>[^\s<]{{1,256}}){_SEPARATOR}"),
        _DEEPSEEK_START,
        f"{_DEEPSEEK_START}NAME{_SEPARATOR}",
        example=f"{_DEEPSEEK_START}its name{_SEPARATOR}{{...}}{_DEEPSEEK_END}",
    ),
    "deepseek_v4_1": CallFormat(
        {
            **_in_section(
                [f"<{_DSML} calls>", f"<{_DSML} invoke", f"</{_DSML} invoke>", f"</{_DSML} calls>"],
                r'name="(?P<name>[^"]{1,256})">',
                "(?P<ended>)",
            ),
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf'<{_DSML} parameter name="(?P<key>[^"]{{1,256}})" string="(?P<string>true|false)">'
                rf"(?P<value>.*?)(?:</{_DSML} parameter>|\Z)",
                "value_parser_by": {"group": "string", "parsers": {"false": {"name": "json"}}},
            },
            "transform": _ENDED_CALL,
        },
        f'<{_DSML} calls>\n<{_DSML} invoke name="',
        f'<{_DSML} calls>\n<{_DSML} invoke name="NAME">\n',
    ),
    "kimi": CallFormat(
        _in_section(_KIMI, r"(?:functions\.)?(?P<name>[^\s<]{1,256}):\d{1,9}\s*+<\|tool_call_argument_begin\|>"),
        f"{_KIMI[0]}{_KIMI[1]}functions.",
        f"{_KIMI[0]}{_KIMI[1]}functions.NAME:0<|tool_call_argument_begin|>",
        id_prefix="functions.NAME:",
    ),
}
# What a template has that writes each format. The first that is found decides.
_SIGNS = {
    "<function=": "qwen_xml",
    "<arg_key>": "glm",
    "<tool_call>": "hermes",
    "<|tool_call>call:": "gemma4",
    "[ARGS]": "mistral",
    "[TOOL_CALLS]": "mistral_json",
    f"<{_DSML} calls>": "deepseek_v4_1",
    _KIMI[0]: "kimi",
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
    if found := next((name for sign, name in _SIGNS.items() if sign in template), None):
        return found
    # Those of R1's distilled models have the tokens too, but write no call of a message that has content.
    if _SEPARATOR in template and re.search(r"'tool_calls'(] is defined| in message)", template):
        return "deepseek_v3" if "```json" in template else "deepseek_v3_1"
    if "tools" not in template:
        return "hermes"
    if "<|channel|>" in known:
        return "harmony"
    return "llama3" if "ipython" in template else "unknown"
