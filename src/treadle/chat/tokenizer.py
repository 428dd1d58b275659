"""The one writer of prompts, from messages to ids through the chat template, and the way back from ids to text."""

import contextlib
import datetime
import functools
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.chat.control import MARK, ControlTokens, unmarked
from treadle.chat.formats import format_of
from treadle.chat.images import TAG, ImageReader, PromptImages, as_parts
from treadle.chat.messages import (
    Tools,
    normal_message,
    normal_tool,
    spelt_out,
    with_arguments_as_text,
    with_call_ids,
    with_joined_users,
)
from treadle.chat.replies import Completion, ReplyReader
from treadle.config.data import DataConfig
from treadle.errors import InputError, summary
from treadle.images import with_placeholders
from treadle.records import Ids, Message, Turn
from treadle.system.files import read_text

log = logging.getLogger(__name__)


# Some tokenizers call these special, but rewards and parsers need to see them.
_VISIBLE = {"<think>", "</think>", "<answer>", "</answer>", "<tool_call>", "</tool_call>"}
_TOOL_RESULT = {"<tool_response>", "</tool_response>"}
# As arguments of `apply_chat_template`, these would cut prompts or change what it returns.
_RESERVED = {"add_generation_prompt", "conversation", "max_length", "messages", "padding", "tokenize", "truncation"}
_RESERVED |= {"continue_final_message", "sanitize_control_tokens"}
PROBE, _ASKED = "\u2603", {"role": "user", "content": "a"}  # For finding out what a template does.


class Written(str):
    """A message's content that is the policy's own earlier turn, and so keeps its control tokens."""


class ChatTokenizer:
    """The text that it renders and tokenises may hold the marks of `control`, and the tags of `images`."""

    def __init__(
        self, tokenizer: Any, data: DataConfig, tool_format: str = "auto", images: ImageReader | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.image_reader = images
        self._data = data
        if reserved := _RESERVED & set(data.template):
            raise InputError(f"data.template.{min(reserved)} is not an argument of the template: Treadle sets it.")
        self.arguments = dict(data.template)
        if file := self.arguments.pop("chat_template", None):
            template = read_text(Path(str(file)))
        else:
            template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        for name in self.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                log.warning(f"data.template.{name} has no effect: the chat template never mentions it.")
        self.template = _fixed_date_macro(data.date) + template if "strftime_now" in template else template
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= set(tokenizer.all_special_ids)
        # Some families' marks of a turn are not called special. Tags that prompts ask for keep their ids.
        tags = _VISIBLE | _TOOL_RESULT
        others = {index for index, token in added.items() if token.strip() and token in template and token not in tags}
        control = {index: tokenizer.convert_ids_to_tokens(index) for index in special | others}
        self._control_ids = {index for index, token in control.items() if token not in _VISIBLE and len(token) > 1}
        self._in_prompts = ControlTokens(control.values())
        self._in_replies = ControlTokens(control[index] for index in self._control_ids)
        own = None if file else getattr(tokenizer, "response_template", None)
        self.format = format_of(template, "".join(added.values()), tool_format, own)
        hidden = {index for index in special if control[index] not in _VISIBLE}
        self._delimiters = {index: control[index] for index in hidden if self.format.mentions(control[index])}
        self._hidden = hidden - self._delimiters.keys()
        self._endings: dict[frozenset[int], list[int]] = {}
        bos = tokenizer.bos_token_id
        self._bos = bos if tokenizer("a")["input_ids"][:1] == [bos] else None
        # Some vision-language models' templates write nothing of content that is plain text.
        self._needs_parts = False
        if images and self.template:
            self._needs_parts = PROBE not in self._apply([{"role": "user", "content": PROBE}], False, {})

    def new_images(self) -> PromptImages:
        return PromptImages(self.image_reader, self.tokenizer)

    def encode(self, messages: Sequence[Message], tools: Tools = (), arguments: Mapping[str, Any] = {}) -> Ids:
        """Of a row of data. With `data.prefill`, the model goes on with a final assistant message."""
        continues = self._data.prefill and messages[-1]["role"] == "assistant"
        images = self.new_images()
        text = self.render(messages, tools, arguments, continues, images)
        if MARK in text:
            log.warning(
                "Some prompts spell out control tokens, which the model reads as plain text. "
                "To let them through, set data.control_tokens=true."
            )
        return self.opening(text, images)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        arguments: Mapping[str, Any] = {},
        continues: bool = False,
        images: PromptImages | None = None,
        closed: bool = False,
    ) -> str:
        """The text that asks for the next assistant turn, unless it is `closed`. With no template, it is raw text."""
        images = images or self.new_images()
        messages = images.tagged(messages)
        if not self._data.legacy:
            messages = self.with_own_ids([self._prepared(message) for message in messages])
            tools, arguments = self.as_text([list(map(normal_tool, tools)), dict(arguments)])
        writes_calls = "tool_calls" in self.template and not self._data.legacy
        described = bool(tools) and "tools" not in self.template
        if "tools" not in self.template and (tools or not writes_calls):
            own_call = self.format.calls.example if writes_calls and self.format.calls else ""
            messages, tools = spelt_out(messages, tools, own_call), ()
        if described and self.template and not self._has_system_role:
            messages = with_joined_users([messages[0] | {"role": "user"}, *messages[1:]])
        if not self.template:
            if any(TAG.search(message["content"]) for message in messages):
                raise InputError("an image needs a chat template. Name a file in data.template.chat_template.")
            if [message["role"] for message in messages] == ["user", *["assistant"] * (continues or closed)]:
                return "".join(message["content"] for message in messages)
            raise InputError(
                "this prompt has several messages, but the model has no chat template. "
                "Name a template file in data.template.chat_template, or use plain text and no data.system."
            )
        options = {**self.arguments, **arguments, **({"tools": list(tools)} if tools else {})}
        template = functools.partial(self._apply, continues=continues, options=options, closed=closed)
        try:
            return images.rendered(messages, template)
        except Exception as error:  # A template is a program, and can raise anything.
            with contextlib.suppress(Exception):
                if any("tool_calls" in message for message in messages):
                    return images.rendered(list(map(with_arguments_as_text, messages)), template)
                if described:  # The results of several calls are a user's message each.
                    return images.rendered(with_joined_users(messages), template)
            raise InputError(f"the chat template cannot render these messages: {unmarked(summary(error))}") from None

    def with_own_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """With the ids of calls that the model would have written, where it writes them."""
        prefix = self.format.calls.id_prefix if self.format.calls else ""
        return with_call_ids(messages, prefix) if prefix else messages

    @functools.cached_property
    def _has_system_role(self) -> bool:
        return PROBE in self._tried([{"role": "system", "content": PROBE}, _ASKED])

    @functools.cached_property
    def needs_calls(self) -> bool:
        """Whether the template refuses or drops a tool's result, unless the message before it has `tool_calls`."""
        talk = [_ASKED, {"role": "assistant", "content": "b"}, {"role": "tool", "content": PROBE}]
        return "tools" in self.template and PROBE not in self._tried(talk)

    @functools.cached_property
    def needs_reasoning_apart(self) -> bool:
        """Whether the template adds an empty block of reasoning to a reply whose own is not in `reasoning_content`."""
        whole = {"role": "assistant", "content": f"<think>{PROBE}</think>b"}
        apart = {"role": "assistant", "content": "b", "reasoning_content": PROBE}
        written, wanted = (self._tried([_ASKED, reply]) for reply in (whole, apart))
        return PROBE in wanted and written.count("</think>") > wanted.count("</think>")

    def _tried(self, messages: Sequence[Message]) -> str:
        try:
            return self._apply(messages, False, self.arguments, closed=True)
        except Exception:
            return ""

    def as_text(self, value: Any) -> Any:
        """Users' text, or any JSON, such that no control token comes of it."""
        return self._in_prompts.marked(value) if self._guards else value

    @property
    def _guards(self) -> bool:
        return bool(self.template) and not self._data.control_tokens

    def _prepared(self, message: Message) -> Message:
        message = normal_message(message)
        if message["role"] == "developer" and "developer" not in self.template:
            message["role"] = "system"
        # gpt-oss's template has its own word for reasoning, and writes any content before a call in its place.
        reads_thinking = "message.thinking" in self.template and "reasoning_content" not in self.template
        if reads_thinking and message.get("reasoning_content") and not (message["content"] and "tool_calls" in message):
            message.setdefault("thinking", message["reasoning_content"])
        if isinstance(message["content"], Written) or not self._guards:
            return message
        return (self._in_replies if message["role"] == "assistant" else self._in_prompts).marked(message)

    def _apply(
        self, messages: Sequence[Message], continues: bool, options: Mapping[str, Any], closed: bool = False
    ) -> str:
        return self.tokenizer.apply_chat_template(
            list(map(as_parts, messages) if self._needs_parts else messages),
            chat_template=self.template,
            add_generation_prompt=not (continues or closed),
            continue_final_message=continues,
            tokenize=False,
            **options,
        )

    def opening(self, text: str, images: PromptImages | None = None) -> Ids:
        """The ids of text that a sequence starts with."""
        first = TAG.split(text, maxsplit=1)[0].partition(MARK)[0]
        rest = text[len(first) :]
        ids = [
            *self.tokenizer(first, add_special_tokens=False, verbose=False)["input_ids"],
            *(self.continuation(rest, images) if rest else ()),
        ]
        # A tokenizer that adds BOS belongs to a model that expects exactly one, whether or not the template writes it.
        if self._bos is not None:
            while ids[:1] == [self._bos]:
                ids = ids[1:]
            ids = [self._bos, *ids]
        return tuple(ids)

    def continuation(self, text: str, images: PromptImages | None = None) -> Ids:
        """The ids of text that follows others."""
        first, *rest = TAG.split(text)
        ids = list(self._following(first))
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            assert images is not None
            ids += images.placed(int(number), self._following(after))
        return tuple(ids)

    def _following(self, text: str) -> Ids:
        """Some tokenizers would put a space before it, if it stood first."""
        anchor = self.tokenizer.eos_token or ""
        pieces = self.tokenizer([anchor + piece for piece in text.split(MARK)], add_special_tokens=False)["input_ids"]
        return tuple(token for ids in pieces for token in ids[bool(anchor) :])

    def response(self, text: str, stop_ids: frozenset[int]) -> Ids:
        """The ids of a whole reply, ended as the template ends one."""
        if stop_ids not in self._endings:
            talk = [_ASKED, {"role": "assistant", "content": PROBE}]
            rendered = self.template and self.tokenizer.apply_chat_template(
                list(map(as_parts, talk)) if self._needs_parts else talk,
                chat_template=self.template,
                tokenize=False,
                **self.arguments,
            )
            after = self.tokenizer(rendered.rpartition(PROBE)[2], add_special_tokens=False)["input_ids"]
            self._endings[stop_ids] = [i for i in (*after, self.tokenizer.eos_token_id, *stop_ids) if i in stop_ids][:1]
        return (*self.tokenizer(text, add_special_tokens=False)["input_ids"], *self._endings[stop_ids])

    def is_control(self, token: int) -> bool:
        return token in self._control_ids

    def verbatim(self, ids: Sequence[int]) -> str:
        """Exactly what the model reads, special tokens included."""
        return verbatim(self.tokenizer, ids)

    def spelling(self, ids: Sequence[int]) -> str:
        """The same, with a mark in each control token that the model only spelt out."""
        text = self.verbatim(ids)
        if len(self._in_replies.find(text)) == sum(token in self._control_ids for token in ids):
            return text
        runs = (
            (real, self.verbatim(list(run))) for real, run in itertools.groupby(ids, self._control_ids.__contains__)
        )
        return "".join(text if real else self._in_replies.marked(text) for real, text in runs)

    def readable(self, ids: Sequence[int], stop_ids: frozenset[int] = frozenset()) -> str:
        """What a `reader` takes: of the special tokens and `stop_ids`, only those that it looks for are left."""
        kept = [i for i in ids if i in self._delimiters or not (i in self._hidden or i in stop_ids)]
        return self.spelling(kept)

    def reader(self, prompt: str, prefill: str = "") -> ReplyReader:
        return ReplyReader(self.format, prompt, prefill, delimiters=tuple(self._delimiters.values()))

    def completion(self, turn: Turn, prompt: str, prefill: str = "") -> Completion:
        """`prompt` is the turn's context, verbatim."""
        return self.reader(prompt, prefill).completion(self.readable(turn.ids))


def verbatim(tokenizer: Any, ids: Sequence[int]) -> str:
    size = len(tokenizer)  # A head can be wider than its tokenizer, and ids past the end have no text.
    return tokenizer.decode(
        [i for i in with_placeholders(ids, collapsed=True) if i < size], clean_up_tokenization_spaces=False
    )


def _fixed_date_macro(date: datetime.date) -> str:
    """Jinja that hides transformers' `strftime_now`, which would change the prompts at midnight."""
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m")]
    replacements = "".join(f"|replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}"
