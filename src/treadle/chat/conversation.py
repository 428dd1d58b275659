"""An agent sends its whole history as text on every call. This finds the ids that were really sampled in it.

Each reply that we know is put back as the model wrote it, and the template renders that. If the result starts with an
earlier call's text, it starts with that call's ids too. If the template or the agent has rewritten something, it does
not, and the episode branches.
"""

import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.chat.formats import THINK
from treadle.chat.messages import Tools
from treadle.chat.replies import Reply
from treadle.chat.tokenizer import ChatTokenizer, Written
from treadle.config.rollout import EpisodeConfig
from treadle.errors import InputError
from treadle.records import Ids, Message, Request, Turn

CHARACTERS_A_TOKEN = 32  # More than any real text averages, so that a huge prompt is refused before it is tokenised.


class ContextTooLong(InputError):
    pass


class LimitReached(InputError):
    """An episode has used up its turns or its tokens."""


@dataclass(frozen=True)
class TokenizedText:
    text: str
    ids: Ids


@dataclass(frozen=True)
class _Said:
    text: str  # As the model wrote it.
    reasoning: str


class Conversation:
    def __init__(self, codec: ChatTokenizer, longest: int, arguments: Mapping[str, Any] = {}) -> None:
        """`arguments` are a row's own, for the chat template."""
        self._tokenizer = codec
        self._arguments = arguments
        self._images = codec.new_images()
        self._longest = longest
        self._written: dict[str, list[_Said]] = {}  # For each reply, every time that it was given.
        self._calls: list[TokenizedText] = []  # Each with its completion.

    @property
    def arguments(self) -> Mapping[str, Any]:
        """For the chat template: the config's and the row's."""
        return {**self._tokenizer.arguments, **self._arguments}

    def render(
        self, messages: Sequence[Message], tools: Tools, asked: Mapping[str, Any] = {}, continues: bool = False
    ) -> str:
        """The messages are in their normal form. `asked` are this call's own arguments for the template."""
        arguments = {**self._arguments, **asked}
        messages = self._tokenizer.with_own_ids(messages)
        known = list(zip(messages, self._originals(messages), strict=True))
        restored = [self._restored(message, said) for message, said in known]
        if any(isinstance(message["content"], Written) for message in restored):
            with contextlib.suppress(InputError):  # Some templates refuse their own control tokens in content.
                return self._tokenizer.render(restored, tools, arguments, continues, self._images)
        messages = [_with_reasoning(message, said) for message, said in known]
        return self._tokenizer.render(messages, tools, arguments, continues, self._images)

    def context(self, text: str) -> TokenizedText:
        if len(text) > CHARACTERS_A_TOKEN * self._longest:
            raise ContextTooLong(
                f"This prompt has {len(text)} characters, and the context length is {self._longest} tokens."
            )
        earlier = max((it for it in self._calls if text.startswith(it.text)), key=lambda it: len(it.text), default=None)
        if earlier is None:
            return TokenizedText(text, self._tokenizer.opening(text, self._images))
        return TokenizedText(text, earlier.ids + self._tokenizer.continuation(text[len(earlier.text) :], self._images))

    def remember(
        self, context: TokenizedText, turn: Turn, reply: Reply, opening: str, stop_ids: frozenset[int]
    ) -> None:
        """`opening` is the end of the context that the reply was made to start with."""
        codec = self._tokenizer
        self._calls.append(TokenizedText(context.text + codec.spelling(turn.ids), context.ids + turn.ids))
        if turn.ids and (turn.ids[-1] in stop_ids or turn.finish_reason == "length"):  # No stop string was cut off it.
            text = opening + codec.spelling(turn.ids[:-1] if turn.ids[-1] in stop_ids else turn.ids)
            tail = context.text[context.text.rfind("<think>") :]
            thinking = tail if tail.strip() == "<think>" else ""
            key = _key(reply.content, [(call.name, call.arguments) for call in reply.calls])
            self._written.setdefault(key, []).append(_Said(thinking + text, reply.reasoning))

    def remember_raw(self, context: TokenizedText, turn: Turn) -> None:
        """Of a prompt that went through no template, and whose sequel therefore has no marks."""
        self._calls.append(TokenizedText(context.text + self._tokenizer.verbatim(turn.ids), context.ids + turn.ids))

    def _originals(self, messages: Sequence[Message]) -> list[_Said | None]:
        """Replies that read the same are told apart by their reasoning or, if that was not sent back, their order."""
        found: list[_Said | None] = []
        later: Counter[str] = Counter()
        for message in reversed(messages):
            calls = [(it["function"]["name"], it["function"]["arguments"]) for it in message.get("tool_calls", ())]
            key = _key(message["content"], calls) if message["role"] == "assistant" else ""
            given = self._written.get(key, [])
            said = given[max(len(given) - 1 - later[key], 0)] if given else None
            if said and (reasoning := message.get("reasoning_content", said.reasoning)) != said.reasoning:
                said = next((it for it in reversed(given) if it.reasoning == reasoning), said)
            found.append(said)
            later[key] += 1
        return found[::-1]

    def _restored(self, message: Message, said: _Said | None) -> Message:
        if said is None or ("tool_calls" in message and self._tokenizer.needs_calls):
            return _with_reasoning(message, said)
        if said.text.startswith(THINK[0]) and self._tokenizer.needs_reasoning_apart:
            reasoning, _, rest = said.text.removeprefix(THINK[0]).partition(THINK[1])
            return {"role": "assistant", "content": Written(rest), "reasoning_content": reasoning}
        return {"role": "assistant", "content": Written(said.text)}


def _with_reasoning(message: Message, said: _Said | None) -> Message:
    """Most clients do not send it back."""
    return {"reasoning_content": said.reasoning, **message} if said and said.reasoning else message


def _key(content: str, calls: list[tuple[str, Any]]) -> str:
    return json.dumps([content, calls], sort_keys=True)


@dataclass
class Session:
    conversation: Conversation
    template: Request  # How each of its calls samples. Their ids and seeds follow from this one's.
    limits: EpisodeConfig
    turns: dict[int, Turn] = field(default_factory=dict)  # By the order in which they were asked for.
    replies: dict[int, Reply] = field(default_factory=dict)  # What each was read as.
    histories: dict[int, Sequence[Message]] = field(default_factory=dict)  # The messages that each answered.
    limited: bool = False  # Whether a later turn was refused for lack of turns, tokens or context.
    broken: Exception | None = None  # What the engine raised, which is no fault of the agent.
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _reserved: dict[int, int] = field(default_factory=dict)  # For each call under way, the tokens that it may take.
    _own_seconds: float = 0.0
    _since: float = field(default_factory=time.monotonic)

    @contextlib.contextmanager
    def calling(self, asked: Request) -> Iterator[tuple[int, Request]]:
        """Reserve a turn. Gives its number and the request to sample: the agent can only make a completion shorter."""
        if len(self.turns) + len(self._reserved) >= self.limits.turns:
            raise LimitReached(f"This episode has used all {self.limits.turns} of its episode.turns.")
        used = sum(len(turn.ids) for turn in self.turns.values()) + sum(self._reserved.values())
        left = self.limits.tokens - used if self.limits.tokens else asked.max_tokens
        if left < 1:
            raise LimitReached(f"This episode has used all {self.limits.tokens} of its episode.tokens.")
        number = next(self._numbers)
        request = replace(
            self.template.for_turn(number, asked.context),
            id=asked.id,
            max_tokens=min(asked.max_tokens, self.template.max_tokens, left),
            stop=(*self.template.stop, *asked.stop),
            alternatives=asked.alternatives,
            grammar=asked.grammar,
            continues=True,
        )
        self._own_seconds, self._reserved[number] = self.seconds, request.max_tokens
        try:
            yield number, request
        finally:
            del self._reserved[number]
            self._since = time.monotonic()

    @property
    def seconds(self) -> float:
        """The agent's own time: the seconds in which it was not waiting for the model."""
        return self._own_seconds + (0 if self._reserved else time.monotonic() - self._since)
