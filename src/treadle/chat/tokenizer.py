"""Messages to ids through the model's chat template, and ids back to text for rewards and people."""

import datetime
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.chat.replies import Tools
from treadle.config.data import DataConfig
from treadle.errors import InputError, summary
from treadle.records import Ids, Message
from treadle.system.files import read_text

log = logging.getLogger(__name__)


# Some tokenizers call these special, but rewards and parsers need to see them.
_VISIBLE = {"<think>", "</think>", "<answer>", "</answer>", "<tool_call>", "</tool_call>"}
# As arguments of `apply_chat_template`, these would cut prompts or change what it returns.
_RESERVED = {"add_generation_prompt", "conversation", "max_length", "messages", "padding", "tokenize", "truncation"}


class ChatTokenizer:
    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self.tokenizer = tokenizer
        if reserved := _RESERVED & set(data.template):
            raise InputError(f"data.template.{min(reserved)} is not an argument of the template: Treadle sets it.")
        self._arguments = dict(data.template)
        if file := self._arguments.pop("chat_template", None):
            template = read_text(Path(str(file)))
        else:
            template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        for name in self._arguments:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                log.warning(f"data.template.{name} has no effect: the chat template never mentions it.")
        self.template = _fixed_date_macro(data.date) + template if "strftime_now" in template else template
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {
            index
            for index in special | set(tokenizer.all_special_ids)
            if tokenizer.convert_ids_to_tokens(index) not in _VISIBLE
        }
        self._endings: dict[frozenset[int], list[int]] = {}
        bos = tokenizer.bos_token_id
        self._bos = bos if tokenizer("a")["input_ids"][:1] == [bos] else None

    def encode(self, messages: Sequence[Message], tools: Tools = (), arguments: Mapping[str, Any] = {}) -> Ids:
        return self.opening(self.render(messages, tools, arguments))

    def render(self, messages: Sequence[Message], tools: Tools = (), arguments: Mapping[str, Any] = {}) -> str:
        """The text that asks for the next assistant turn. Without a template, a lone user message is raw text."""
        if "tools" not in self.template:
            messages, tools = spelt_out(messages, tools), ()
        if not self.template:
            if [message["role"] for message in messages] == ["user"]:
                return messages[0]["content"]
            raise InputError(
                "this prompt has several messages, but the model has no chat template. "
                "Name a template file in data.template.chat_template, or use plain text and no data.system."
            )
        options = {**self._arguments, **arguments, **({"tools": list(tools)} if tools else {})}
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), chat_template=self.template, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template cannot render this row: {summary(error)}") from None

    def opening(self, text: str) -> Ids:
        """The ids of text that a sequence starts with."""
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        # A tokenizer that adds BOS belongs to a model that expects exactly one, whether or not the template writes it.
        if self._bos is not None:
            while ids[:1] == [self._bos]:
                ids = ids[1:]
            ids = [self._bos, *ids]
        return tuple(ids)

    def continuation(self, text: str) -> Ids:
        """The ids of text that follows others. Some tokenizers would put a space before it, if it stood first."""
        anchor = self.tokenizer.eos_token or ""
        return tuple(self.tokenizer(anchor + text, add_special_tokens=False)["input_ids"][bool(anchor) :])

    def response(self, text: str, stop_ids: frozenset[int]) -> Ids:
        """The ids of a whole reply, ended as the template ends one."""
        if stop_ids not in self._endings:
            talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\u2603"}]
            rendered = self.template and self.tokenizer.apply_chat_template(
                talk, chat_template=self.template, tokenize=False, **self._arguments
            )
            after = self.tokenizer(rendered.rpartition("\u2603")[2], add_special_tokens=False)["input_ids"]
            self._endings[stop_ids] = [i for i in (*after, self.tokenizer.eos_token_id, *stop_ids) if i in stop_ids][:1]
        return (*self.tokenizer(text, add_special_tokens=False)["input_ids"], *self._endings[stop_ids])

    def verbatim(self, ids: Sequence[int]) -> str:
        """Exactly what the model reads, special tokens included."""
        return verbatim(self.tokenizer, ids)

    def text(self, ids: Sequence[int]) -> str:
        """The text without special tokens, apart from the tags that rewards and parsers need."""
        return self.verbatim([i for i in ids if i not in self._hidden])


def verbatim(tokenizer: Any, ids: Sequence[int]) -> str:
    size = len(tokenizer)  # A head can be wider than its tokenizer, and ids past the end have no text.
    return tokenizer.decode([i for i in ids if i < size], clean_up_tokenization_spaces=False)


def _fixed_date_macro(date: datetime.date) -> str:
    """Jinja that hides transformers' `strftime_now`, which would change the prompts at midnight."""
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m")]
    replacements = "".join(f"|replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}"


_INSTRUCTION = (
    "You can call these tools:\n{}\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>.'
)


def spelt_out(messages: Sequence[Message], tools: Tools) -> list[Message]:
    plain = [_plain(message) for message in messages]
    if not tools:
        return plain
    instruction = _INSTRUCTION.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{instruction}"}, *plain[1:]]
    return [{"role": "system", "content": instruction}, *plain]


def _plain(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
    blocks = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *blocks]))}
