"""One request's choices, sampled by the engine: whole, or a few tokens at a time."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from treadle.chat.conversation import ContextTooLong, Conversation, Session, TokenizedText
from treadle.chat.replies import Reply, ReplyReader
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import SamplingConfig
from treadle.errors import InputError
from treadle.gateway.bodies import ChatBody, RequestBody, TextBody
from treadle.protocols import Engine
from treadle.records import Message, Request, Turn

log = logging.getLogger(__name__)

FIRST_PIECE, LARGEST_PIECE = 2, 16  # Tokens. A stream is a request that is extended again and again.


@dataclass(frozen=True)
class ChoiceProgress:
    """All that one choice has so far."""

    index: int
    turn: Turn
    reply: Reply
    done: bool


@dataclass(frozen=True)
class Choice:
    context: TokenizedText
    reader: ReplyReader
    request: Request
    opening: str = ""  # The start of a tool call that the request forced, which is the end of the context.
    messages: Sequence[Message] = ()


@dataclass
class Completions:
    engine: Engine
    codec: ChatTokenizer
    defaults: SamplingConfig
    stop_ids: frozenset[int]
    vocabulary: int
    longest: int
    counts: Counter[str] = field(default_factory=Counter)
    _warned: bool = False

    def plan(self, body: RequestBody, session: Session | None) -> list[Choice]:
        """The request's choices. It raises for all that can be known to be wrong before anything is sampled."""
        conversation = session.conversation if session else Conversation(self.codec, self.longest)
        opening, stop = "", (*self.defaults.stop, *body.stop)
        contexts: Iterable[TokenizedText]
        messages = body.normal_messages() if isinstance(body, ChatBody) else []
        if isinstance(body, ChatBody):
            tools = () if body.tool_choice == "none" else body.tools
            opening = self._opening(body) if tools else ""
            text = conversation.render(messages, body.tools)
            reader = replace(self.codec.reader("" if opening else text), stop=stop, tools=tools)
            contexts = [conversation.context(text + opening)]
        else:
            assert isinstance(body, TextBody)
            reader = replace(self.codec.reader(""), format=None, stop=stop)
            contexts = (conversation.context(it) if isinstance(it, str) else self._of_ids(it) for it in body.prompts)
        if session:
            self._warn_once(body, session.template)
        name = secrets.token_hex(12)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return [
            Choice(
                context,
                reader,
                self._request(body, name, seed, at * body.n + n, context, bool(session)),
                opening,
                messages,
            )
            for at, context in enumerate(contexts)
            for n in range(body.n)
        ]

    async def run(
        self, choices: list[Choice], session: Session | None, report: Callable[[ChoiceProgress], None], stream: bool
    ) -> None:
        """The choices join the engine together. Cancelling this aborts them all."""
        with contextlib.ExitStack() as stack:
            calls = [stack.enter_context(session.calling(it.request)) if session else (0, it.request) for it in choices]
            try:
                async with asyncio.TaskGroup() as tasks:
                    sampled = [
                        tasks.create_task(self._sample(index, choice, request, report, stream))
                        for index, (choice, (_, request)) in enumerate(zip(choices, calls, strict=True))
                    ]
            except ExceptionGroup as errors:
                if session:
                    session.broken = errors.exceptions[0]
                raise errors.exceptions[0] from None
        for choice, (number, request), task in zip(choices, calls, sampled, strict=True):
            last = task.result()
            self.counts.update(prompt=len(last.turn.context), completion=len(last.turn.ids))
            if session:
                session.turns[number], session.replies[number] = last.turn, last.reply
                session.histories[number] = choice.messages
                conversation = session.conversation
                if choice.reader.format:
                    conversation.remember(choice.context, last.turn, last.reply, choice.opening, request.stop_ids)
                else:
                    conversation.remember_raw(choice.context, last.turn)
            report(last)

    async def _sample(
        self, index: int, choice: Choice, request: Request, report: Callable[[ChoiceProgress], None], stream: bool
    ) -> ChoiceProgress:
        turn = None
        piece = FIRST_PIECE if stream else request.max_tokens
        while True:
            limit = min((len(turn.ids) if turn else 0) + piece, request.max_tokens)
            turn = await self.engine.generate(replace(request, max_tokens=limit, begun=turn))
            text = choice.opening + self.codec.readable(turn.ids, request.stop_ids)
            if turn.finish_reason != "length" or limit == request.max_tokens:
                return ChoiceProgress(index, turn, choice.reader.whole(text), done=True)
            report(ChoiceProgress(index, turn, choice.reader.so_far(text), done=False))
            piece = min(piece + 1, LARGEST_PIECE)

    def _opening(self, body: ChatBody) -> str:
        """The start of the tool call that the request forces, if it does."""
        wanted, calls = body.tool_choice, self.codec.format.calls
        if wanted == "auto" and "tool_calls" in self.codec.format.fields:
            return ""
        if calls is None:
            raise InputError("It is not known how this model writes tool calls. Set gateway.tool_format.")
        if isinstance(wanted, str):
            return calls.any_tool
        return calls.named.replace("NAME", self.codec.as_text(wanted.function.name))

    def _of_ids(self, ids: list[int]) -> TokenizedText:
        if not all(0 <= token < self.vocabulary for token in ids):
            raise InputError(f"A prompt's ids go from 0 to {self.vocabulary - 1}.")
        return TokenizedText(self.codec.verbatim(ids[: self.longest]), tuple(ids))

    def _request(
        self, body: RequestBody, name: str, seed: int, index: int, context: TokenizedText, in_episode: bool
    ) -> Request:
        defaults, room = self.defaults, self.longest - len(context.ids)
        if not context.ids:
            raise InputError("The prompt is empty.")
        if room < (1 if in_episode else body.max_tokens or 1):
            raise ContextTooLong(
                f"This model's maximum context length is {self.longest} tokens, but the prompt has {len(context.ids)}"
                f"{f' and max_tokens is {body.max_tokens}' if body.max_tokens else ''}."
            )
        return Request(
            id=f"{name}/{index}",
            context=context.ids,
            seed=Request.seed_of(f"{seed}/{index}"),
            max_tokens=min(body.max_tokens or defaults.max_tokens, room),
            temperature=defaults.temperature if body.temperature is None else body.temperature,
            top_p=body.top_p or defaults.top_p,
            top_k=body.top_k or defaults.top_k,
            stop_ids=self.stop_ids | set(defaults.stop_ids),
            stop=(*defaults.stop, *body.stop),
            group=name,
            alternatives=min(body.alternatives or 0, self.vocabulary),
            continues=True,
        )

    def _warn_once(self, body: RequestBody, own: Request) -> None:
        keys = ("temperature", "top_p", "top_k", "seed")
        differing = [key for key in keys if getattr(body, key) not in (None, getattr(own, key))]
        differing += ["max_tokens"] * ((body.max_tokens or 0) > own.max_tokens)
        if differing and not self._warned:
            self._warned = True
            log.warning(f"The agent sets {' and '.join(differing)}, but the config's sampling overrides the agent's.")
