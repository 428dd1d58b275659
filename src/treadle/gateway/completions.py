"""One request's choices, sampled by the engine: whole, or a few tokens at a time."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from treadle.chat.conversation import ContextTooLong, Conversation, Session, TokenizedText
from treadle.chat.grammar import grammar_of, is_strict, tokens_of
from treadle.chat.replies import Reply, ReplyReader
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import SamplingConfig
from treadle.errors import InputError
from treadle.gateway.arguments import TemplateArguments, overridden
from treadle.gateway.request import CompletionRequest
from treadle.protocols import Engine
from treadle.records import Grammar, Message, Request, Turn, prefill_of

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
    constrains: bool = True  # Whether the engine takes a grammar. A server would not say which ids it allowed.

    def __post_init__(self) -> None:
        self._arguments = TemplateArguments(self.codec)
        self._warned: set[str] = set()

    def plan(self, asked: CompletionRequest, session: Session | None) -> list[Choice]:
        """The request's choices. It raises for all that can be known to be wrong before anything is sampled."""
        if session:
            self._warn_once(_differing(asked, session.template), "the config's sampling")
        name = secrets.token_hex(12)
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        choices: list[Choice] = []
        grammar = None
        for context, reader, opening in self._prompts(asked, session):
            if not choices:
                grammar = self._grammar(asked, reader, opening)
            for _ in range(asked.n):
                request = self._request(asked, name, seed, len(choices), context, bool(session))
                choices.append(Choice(context, reader, replace(request, grammar=grammar), opening, asked.messages))
        return choices

    def _grammar(self, asked: CompletionRequest, reader: ReplyReader, opening: str) -> Grammar | None:
        """Clients make tools `strict` unasked, so where only that cannot be kept, the request still goes ahead."""
        if asked.output_schema is None and not any(map(is_strict, reader.tools)):
            return None
        try:
            if not self.constrains:
                raise InputError("Constrained output needs rollout.engine: builtin.")
            if asked.continues:
                raise InputError("A reply that has been begun cannot be constrained.")
            tokens_of(self.codec.tokenizer, self.vocabulary)
            return grammar_of(self.codec, asked.output_schema, reader.tools, reader.prompt, opening)
        except InputError as error:
            if asked.output_schema is not None:
                raise
            if "strict" not in self._warned:
                self._warned.add("strict")
                log.warning(f"Some tools are `strict`, but their calls are not constrained. {error}")
            return None

    def count(self, asked: CompletionRequest, session: Session | None) -> int:
        """The tokens of its prompt, even if the context has no room for them."""
        return sum(len(context.ids) for context, _, _ in self._prompts(asked, session))

    def _prompts(
        self, asked: CompletionRequest, session: Session | None
    ) -> Iterator[tuple[TokenizedText, ReplyReader, str]]:
        """Each with the reader of its replies, and its `Choice.opening`."""
        conversation = session.conversation if session else Conversation(self.codec, self.longest)
        stop = (*self.defaults.stop, *asked.stop)
        for prompt in asked.prompts:
            context = conversation.context(prompt) if isinstance(prompt, str) else self._of_ids(prompt)
            yield context, replace(self.codec.reader(""), format=None, stop=stop), ""
        if asked.messages:
            arguments = self._arguments.asked(asked)
            if session:
                dropped = overridden(arguments, conversation.arguments)
                differing = [name for name in sorted(dropped) if arguments[name] != conversation.arguments.get(name)]
                self._warn_once(differing, "data.template or the row")
                arguments = {name: value for name, value in arguments.items() if name not in dropped}
            tools = () if asked.tool_choice == "none" else asked.tools
            opening = self._opening(asked) if tools else ""
            text = conversation.render(asked.messages, asked.tools, arguments, asked.continues)
            reader = self.codec.reader("" if opening else text, prefill_of(asked.messages) if asked.continues else "")
            yield conversation.context(text + opening), replace(reader, stop=stop, tools=tools), opening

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

    def _opening(self, asked: CompletionRequest) -> str:
        """The start of the tool call that the request forces, if it does."""
        calls = self.codec.format.calls
        if asked.tool_choice == "auto" and "tool_calls" in self.codec.format.fields:
            return ""
        if calls is None:
            raise InputError("It is not known how this model writes tool calls. Set gateway.tool_format.")
        if asked.tool_name is None:
            return calls.any_tool
        return calls.named.replace("NAME", self.codec.as_text(asked.tool_name))

    def _of_ids(self, ids: list[int]) -> TokenizedText:
        if not all(0 <= token < self.vocabulary for token in ids):
            raise InputError(f"A prompt's ids go from 0 to {self.vocabulary - 1}.")
        return TokenizedText(self.codec.verbatim(ids[: self.longest]), tuple(ids))

    def _request(
        self, asked: CompletionRequest, name: str, seed: int, index: int, context: TokenizedText, in_episode: bool
    ) -> Request:
        defaults, room = self.defaults, self.longest - len(context.ids)
        if not context.ids:
            raise InputError("The prompt is empty.")
        if room < (1 if in_episode or not asked.must_fit else asked.max_tokens or 1):
            raise ContextTooLong(
                f"This model's maximum context length is {self.longest} tokens, but the prompt has {len(context.ids)}"
                f"{f' and max_tokens is {asked.max_tokens}' if asked.max_tokens else ''}."
            )
        return Request(
            id=f"{name}/{index}",
            context=context.ids,
            seed=Request.seed_of(f"{seed}/{index}"),
            max_tokens=min(asked.max_tokens or defaults.max_tokens, room),
            temperature=defaults.temperature if asked.temperature is None else asked.temperature,
            top_p=asked.top_p or defaults.top_p,
            top_k=asked.top_k or defaults.top_k,
            stop_ids=self.stop_ids | set(defaults.stop_ids),
            stop=(*defaults.stop, *asked.stop),
            group=name,
            alternatives=min(asked.alternatives or 0, self.vocabulary),
            continues=True,
        )

    def _warn_once(self, keys: Sequence[str], source: str) -> None:
        if keys and source not in self._warned:
            self._warned.add(source)
            log.warning(f"The agent sets {' and '.join(keys)}, but {source} overrides the agent's.")


def _differing(asked: CompletionRequest, own: Request) -> list[str]:
    keys = ("temperature", "top_p", "top_k", "seed")
    differing = [key for key in keys if getattr(asked, key) not in (None, getattr(own, key))]
    return differing + ["max_tokens"] * ((asked.max_tokens or 0) > own.max_tokens)
