"""What a reply may be, from a JSON schema and from `strict` tools, as grammars in llguidance's dialect of Lark."""

import functools
import importlib.util
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from treadle.chat.formats import THINK, CallFormat
from treadle.chat.messages import Tools, normal_tool
from treadle.chat.replies import opens_reasoning
from treadle.chat.tokenizer import ChatTokenizer
from treadle.errors import InputError
from treadle.records import Grammar

log = logging.getLogger(__name__)

Json = Mapping[str, Any]
MAX_CHARACTERS = 200_000  # Of a grammar, which is mostly its schemas.
# With no choice of white space, a model cannot fill its reply with that.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# `REST` lets a token run past the end of a call's arguments, as `}}` does.
_SHARED = r"""
SPACE: /\s{1,4}/
REST: /(.|\n)+/
text[lazy]: /(.|\n)*\n<\/parameter>\n/
"""


def is_installed() -> bool:
    return importlib.util.find_spec("llguidance") is not None


@functools.lru_cache(maxsize=2)
def tokens_of(tokenizer: Any, vocabulary: int) -> Any:
    """The tokenizer as llguidance has it, which takes about a second to make."""
    if not is_installed():
        raise InputError("Constrained output needs llguidance. Install Treadle with its `agents` extra.")
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)))
    except ValueError as error:
        raise InputError(f"Output cannot be constrained with this model's tokenizer: {error}") from None


def is_strict(tool: Json) -> bool:
    return tool["function"].get("strict") is True


def grammar_of(
    codec: ChatTokenizer, schema: Json | None, tools: Tools, prompt: str, opening: str = ""
) -> Grammar | None:
    """The `prompt` may end inside reasoning, which is free, or with the `opening` of a call."""
    calls, writer = codec.format.calls, _Writer(codec)
    trigger = calls.any_tool.rstrip() if calls and tools else ""
    call = None
    if calls and any(map(is_strict, tools)) and writer.knows(calls):
        call = writer.call(calls, tools, trigger)
        if opening:
            return Grammar(writer.call(calls, tools, opening), False, trigger, call)
    after = next((tags[1] for tags in (codec.format.tags, THINK) if opens_reasoning(prompt, "", tags)), "")
    if schema is None or opening:
        return Grammar(None, False, trigger, call, after) if call else None
    header = writer.literal(_FINAL_CHANNEL) if "<|channel|>" in codec.template else "SPACE?" if after else ""
    choices = [f"{header} {_json(schema)}", *(["SPACE? " + writer.literal(trigger)] if trigger else ())]
    return Grammar(_checked(choices), True, trigger, call, after)


class _Writer:
    def __init__(self, codec: ChatTokenizer) -> None:
        self._added: dict[str, int] = codec.tokenizer.get_added_vocab()

    @staticmethod
    def knows(calls: CallFormat) -> bool:
        known = "<function=" in calls.named or "content_args" not in calls.field
        if not known:
            log.warning("Tools are `strict`, but in this family's format of calls their arguments are not constrained.")
        return known

    def literal(self, text: str) -> str:
        """A control token in it is that token, and no spelling of it."""
        tokens = sorted((token for token in self._added if token.strip() and token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(f"<[{self._added[it]}]>" if it in tokens else json.dumps(it) for it in pieces if it)

    def call(self, calls: CallFormat, tools: Tools, written: str) -> str:
        """The rest of a call whose start has been `written`, as far as the end of its arguments."""
        choices = []
        for tool in map(normal_tool, tools):
            header = calls.named.replace("NAME", tool["function"]["name"])
            if header.startswith(written):
                schema = {"type": "object", **(tool["function"].get("parameters") or {})}
                arguments = _parameters(schema) if "<function=" in header else f'" "? {_json(schema)}'
                choices.append(f"{self.literal(header[len(written) :])} {arguments * is_strict(tool)} REST?")
        return _checked(choices)


def _parameters(schema: Json) -> str:
    """As Qwen's XML has them: a string is bare, and any other value is JSON."""
    parts, required = [], schema.get("required") or ()
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    properties = schema.get("properties") or {}
    if not (isinstance(properties, dict) and all(isinstance(it, dict) for it in properties.values())):
        raise InputError("A strict tool's `properties` must each be a schema.")
    for name, inner in properties.items():
        end = json.dumps("\n</parameter>\n")
        if isinstance(inner.get("enum"), list):
            spelt = (it if isinstance(it, str) else json.dumps(it) for it in inner["enum"])
            value = f"({' | '.join(map(json.dumps, spelt))}) {end}"
        else:
            value = "text" if _may_be_text(inner) else f"{_json({**definitions, **inner})} {end}"
        start = json.dumps(f"<parameter={name}>\n")
        parts.append(f"({start} {value}){'' if name in required else '?'}")
    return " ".join([*parts, '"</function>"'])


def _may_be_text(schema: Json) -> bool:
    choices = schema.get("anyOf")
    kinds = (
        [it.get("type") for it in choices if isinstance(it, dict)] if isinstance(choices, list) else schema.get("type")
    )
    return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)


def _json(schema: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})


def _checked(choices: list[str]) -> str:
    from llguidance import LLMatcher

    lark = f"start: {' | '.join(choices)}{_SHARED}"
    if len(lark) > MAX_CHARACTERS:
        raise InputError(f"The schemas to follow are over the limit of {MAX_CHARACTERS:,} characters.")
    if problem := LLMatcher.validate_grammar(lark):
        raise InputError(f"A schema cannot be followed: {problem.strip().splitlines()[0]:.300}")
    return lark
