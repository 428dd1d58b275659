"""Rows that hold their own replies: chats for SFT, and pairs as TRL, ms-swift and Anthropic's HH have them."""

import re
from dataclasses import dataclass
from typing import Any

from treadle.chat.messages import normal_message, text_of
from treadle.config.data import DataConfig
from treadle.data import layouts
from treadle.data.layouts import Row, as_messages, first_of, named, value_of
from treadle.errors import InputError
from treadle.records import Message, shared_length

CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_messages")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # The last is the assistant's.
    start: int = 0  # Those before it are only context.

    @property
    def trained(self) -> list[int]:
        """Which messages train. OpenAI's files leave one out by `weight: 0`, and ms-swift's by `loss: false`."""
        return [
            at
            for at, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and at >= max(self.start, 1)
            and 0 not in map(message.get, ("weight", "loss"))
        ]


def chats_of(row: Row, data: DataConfig, file: str) -> list[Chat]:
    """One, or the chosen and the rejected."""
    if data.layout == "pairs":
        chosen, rejected = (_finished(it, row, data, file) for it in _pair(row, data))
        shared = shared_length(chosen, rejected)
        chats = [Chat(it, min(shared, len(chosen) - 1, len(rejected) - 1)) for it in (chosen, rejected)]
    else:
        chats = [Chat(_finished(_chat(row, data), row, data, file))]
    if not all(chat.trained for chat in chats):
        raise InputError("this row has no assistant message to train on.")
    return chats


def is_pair(row: Row, data: DataConfig) -> bool:
    return bool(data.columns.rejected or first_of(row, REJECTED))


def _chat(row: Row, data: DataConfig) -> list[Message]:
    """Of a pair, it is the chosen."""
    if is_pair(row, data) and not data.columns.response:
        return _pair(row, data)[0]
    messages = layouts.messages_of(row, data)
    name = named(row, data.columns.response, "response")
    if not name and messages[-1]["role"] != "assistant":
        name = first_of(row, layouts.RESPONSE) or data.columns.answer or first_of(row, ("solution", *layouts.ANSWER))
    if (response := value_of(row, name)) not in (None, ""):
        return _answered(messages, _replies(response))
    if name or not any(message["role"] == "assistant" for message in messages):
        raise InputError(
            f"this row has no response to train on. Its columns are: {', '.join(row)}. End its messages with the "
            f"assistant's, call a column {', '.join(layouts.RESPONSE[:3])}, or set data.columns.response."
        )
    return messages


def _pair(row: Row, data: DataConfig) -> tuple[list[Message], list[Message]]:
    columns = data.columns
    chosen = value_of(row, named(row, columns.chosen, "chosen") or first_of(row, CHOSEN))
    rejected = value_of(row, named(row, columns.rejected, "rejected") or first_of(row, REJECTED))
    prompt = layouts.messages_of(row, data) if layouts.prompt_column(row, columns) else []
    if chosen is None and prompt and not columns.chosen:  # ms-swift's layout.
        chosen = prompt if prompt[-1]["role"] == "assistant" else value_of(row, first_of(row, layouts.RESPONSE))
    if any(it in (None, "", []) for it in (chosen, rejected)):
        raise InputError(
            f"this row is no pair: it needs both a `chosen` and a `rejected`. Its columns are: {', '.join(row)}. "
            "Name others in data.columns.chosen and data.columns.rejected."
        )
    if len(prompt) == 1 and _is_dialogue(prompt[0]["content"]):
        prompt = _dialogue(prompt[0]["content"])
    if not prompt and all(isinstance(layouts.unquoted(it), str) and not _is_dialogue(it) for it in (chosen, rejected)):
        shared = chosen[: shared_length(chosen, rejected)].rpartition(" ")[0]
        prompt, chosen, rejected = as_messages(shared), chosen[len(shared) :], rejected[len(shared) :]
    return _answered(prompt, _replies(chosen)), _answered(prompt, _replies(rejected))


def _replies(value: Any) -> list[Message]:
    value = layouts.unquoted(value)
    if _is_dialogue(value):
        return _dialogue(value)
    return as_messages(value if isinstance(value, list) else [value if isinstance(value, dict) else _said(value)])


def _said(content: Any) -> Message:
    return {"role": "assistant", "content": content}


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _dialogue(text: str) -> list[Message]:
    _, *pieces = _SPEAKER.split(text)
    said = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": content} for speaker, content in said]


def _answered(prompt: list[Message], replies: list[Message]) -> list[Message]:
    """Replies that start before the assistant speaks are a whole conversation. Others replace the prompt's own."""
    if replies[0]["role"] != "assistant":
        return replies
    last = max((at for at, message in enumerate(prompt) if message["role"] != "assistant"), default=-1)
    return [*prompt[: last + 1], *replies]


def _finished(messages: list[Message], row: Row, data: DataConfig, file: str) -> list[Message]:
    """What the assistant says in a row is one turn, and what follows its last turn teaches nothing."""
    joined: list[Message] = []
    for message in layouts.completed(messages, row, data, file):
        if joined and message["role"] == joined[-1]["role"] == "assistant":
            first, second = normal_message(joined.pop()), normal_message(message)
            content = "\n\n".join(filter(None, (text_of(it["content"]) for it in (first, second))))
            calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
            message = first | second | {"content": content} | ({"tool_calls": calls} if calls else {})
        joined.append(message)
    while joined and joined[-1]["role"] != "assistant":
        joined.pop()
    return joined
