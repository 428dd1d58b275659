"""An agent sends its whole history as text on every call. This finds the ids that were really sampled in it.

Each reply that we know is put back as the model wrote it, and the template renders that. If the result starts with an
earlier call's text, it starts with that call's ids too. If the template or the agent has rewritten something, it does
not, and the episode branches.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.chat.codec import Codec
from treadle.chat.replies import Reply, Tools
from treadle.errors import InputError
from treadle.records import Ids, Message, Turn

CHARACTERS_A_TOKEN = 32  # More than any real text averages, so that a huge prompt is refused before it is tokenised.


@dataclass(frozen=True)
class Context:
    text: str
    ids: Ids


class Conversation:
    def __init__(self, codec: Codec, longest: int) -> None:
        self._codec = codec
        self._longest = longest
        self._written: dict[str, str] = {}  # For each reply, the text that it was read from.
        self._calls: list[Context] = []  # Each with its completion.

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        restored = [self._restored(message) for message in messages]
        with contextlib.suppress(InputError):  # Some templates insist on finding a call before its result.
            return self._codec.render(restored, tools)
        return self._codec.render(messages, tools)

    def context(self, text: str) -> Context:
        if len(text) > CHARACTERS_A_TOKEN * self._longest:
            raise InputError(
                f"This prompt has {len(text)} characters, and the context length is {self._longest} tokens."
            )
        earlier = max((it for it in self._calls if text.startswith(it.text)), key=lambda it: len(it.text), default=None)
        if earlier is None:
            return Context(text, self._codec.opening(text))
        return Context(text, earlier.ids + self._codec.continuation(text[len(earlier.text) :]))

    def remember(self, context: Context, turn: Turn, reply: Reply, opening: str, stop_ids: frozenset[int]) -> None:
        """`opening` is the end of the context that the reply was made to start with."""
        self._calls.append(Context(context.text + self._codec.verbatim(turn.ids), context.ids + turn.ids))
        if turn.ids and (turn.ids[-1] in stop_ids or turn.finish_reason == "length"):  # No stop string was cut off it.
            text = opening + self._codec.verbatim(turn.ids[:-1] if turn.ids[-1] in stop_ids else turn.ids)
            thinking = (
                context.text[at:] if context.text[(at := context.text.rfind("<think>")) :].strip() == "<think>" else ""
            )
            self._written[_key(reply.content, [(call.name, call.arguments) for call in reply.calls])] = thinking + text

    def _restored(self, message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        written = self._written.get(_key(message["content"], calls)) if message["role"] == "assistant" else None
        return message if written is None else {"role": "assistant", "content": written}


def _key(content: str, calls: list[tuple[str, Any]]) -> str:
    return json.dumps([content, calls], sort_keys=True)
