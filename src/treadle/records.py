"""The data that moves between the parts, in the order that it flows. Tokens travel, never text.

Shapes: N counts the sampled tokens of a batch, T the tokens of a micro-batch, and P its (source, target) pairs.
K counts the ids that are looked at for each token.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from numpy import int16, int64
    from numpy.typing import NDArray
    from torch import Tensor

    from treadle.images import ImageLayout

Ids = tuple[int, ...]  # Some of a context's may be an `images.ImageToken`.
Message = dict[str, Any]
FinishReason = Literal["stop", "length", "abort"]
TopLogprobs = tuple[tuple[int, float], ...]  # Ids and their log-probabilities, in falling order.
Values = TypeVar("Values")


@dataclass(frozen=True)
class Prompt:
    """One row of data, ready to sample from."""

    ids: Ids
    messages: list[Message]
    answer: Any  # The gold answer: a string, unless the row holds a list or an object. None when it has none.
    row: Mapping[str, Any]  # Every column, as the file has it.
    file: str
    line: int
    response: Ids = ()  # The row's own, with the token that ends it. It is read only if the run trains on them.
    teacher_ids: Ids | None = None  # What a teacher reads in place of `ids`.
    episodes: tuple[Episode, ...] = ()  # The row's own: a chat's assistant turns, or a pair's chosen and rejected.
    source: str = ""  # Its name, in a mixture.
    index: int | None = field(default=None, compare=False)  # Among the rows of its file, from 0.

    @property
    def prefill(self) -> str:
        """The start of the reply, which `ids` end with."""
        return prefill_of(self.messages)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their common prefix."""
    differences = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))


def source_of(prompt: Prompt | None) -> str:
    """A group that a user builds for an algorithm need have no prompt."""
    return prompt.source if prompt else ""


def prefill_of(messages: Sequence[Message]) -> str:
    return messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else ""


@dataclass(frozen=True)
class Position:
    """How far a run has got through its endless series of draws."""

    cursor: int = 0  # The first that has never been drawn.
    pending: tuple[int, ...] = ()  # Drawn, and not yet trained on.


@dataclass(frozen=True)
class Progress:
    """Where a run stands at the end of a step. With the trainer's tensors, it is all that a resume needs."""

    step: int = 0
    position: Position = Position()
    state: Mapping[str, Any] = field(default_factory=dict)  # As JSON: of the `algorithm`, `loop` and `curriculum`.


@dataclass(frozen=True)
class Grammar:
    """What a reply may be. Its two parts are in llguidance's Lark, and text that neither covers is free."""

    start: str | None  # It holds from the start,
    ends: bool  # and unless a call begins, the reply ends with it.
    trigger: str = ""  # How a tool call begins.
    call: str | None = None  # It holds after each trigger.
    after: str = ""  # What ends the reasoning that comes before all this.


@dataclass(frozen=True)
class Request:
    """One call to an engine. What is sampled depends on nothing but these fields and the weights."""

    id: str
    context: Ids
    seed: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int | None = None
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    group: str | None = None  # Requests of one group share a prompt, so they had best share an engine.
    alternatives: int = 0  # How many top log-probabilities to list at each position.
    continues: bool = False  # A later request may start with this one's tokens, so they are worth keeping.
    begun: Turn | None = None  # What has been sampled of it already. That counts in `max_tokens`, and in the result.
    grammar: Grammar | None = None

    def for_turn(self, number: int, context: Ids) -> Request:
        """From the request that stands for a whole episode, that of one of its turns."""
        key = f"{self.id}/{number}"
        return replace(self, id=key, context=context, seed=self.seed_of(key))

    @staticmethod
    def seed_of(key: str) -> int:
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class Turn:
    """What an engine sampled for one request, with the whole context that it was sampled in."""

    context: Ids
    ids: Ids  # The token that stopped the turn is the last of them.
    logprobs: tuple[float, ...]  # For each id: at the request's temperature (1 if greedy), before top-p and top-k.
    versions: tuple[int, ...]  # For each id: how many steps the weights had been trained.
    finish_reason: FinishReason
    # [context + ids - 1, layers, experts a token]: whom each token that was read went to, if that is to be replayed.
    experts: NDArray[int16] | None = field(default=None, compare=False)
    alternatives: tuple[TopLogprobs, ...] = ()  # For each id, if the request asked.
    together: int | None = None  # Turns of a batch that have the same share a micro-batch, so a loss can compare them.
    # Under a grammar, for each id: a bit for each id of the vocabulary that could have stood there, or None for all.
    allowed: tuple[bytes | None, ...] = ()

    @property
    def sampled(self) -> bool:
        """False for a response that came with the data, which has no log-probabilities or versions."""
        return len(self.logprobs) == len(self.ids)


@dataclass
class Played:
    """What the worker that played an episode says of it."""

    scores: dict[str, float | None]  # `agent` is the reward, and the others are only reported.
    tool_errors: int = 0  # Calls in which a tool raised.
    wrong_calls: int = 0  # Those to no such tool, or with arguments that do not fit.
    tracebacks: dict[str, str] = field(default_factory=dict)  # The first of each tool.
    turn_rewards: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt. Its turns form a token tree: they share whatever prefix they have in common."""

    turns: tuple[Turn, ...]
    reward: float | None = None  # None leaves the episode out of the advantages and the loss.
    scores: Mapping[str, float | None] = field(default_factory=dict)  # By reward, unweighted.
    failures: Mapping[str, str] = field(default_factory=dict)  # By reward: a traceback, or what else went wrong.
    counts: Mapping[str, float] = field(default_factory=dict)  # Of what happened in it, such as `tool_calls`.
    answered: bool = True  # False if it ends with a tool call, which is no reply for a reward to grade.
    history: Sequence[Message] = ()  # What its last turn answered, where an agent chose the messages.
    turn_rewards: tuple[float, ...] = ()  # What an environment gave for each turn. They are part of `reward`.
    metrics: Mapping[str, float] = field(default_factory=dict)  # What an environment reported at the end.
    info: Mapping[str, Any] = field(default_factory=dict)  # What a scheduler of ms-swift's tells the rewards.

    @property
    def rewards_by_turn(self) -> list[float]:
        """`reward`, with all that was not given for an earlier turn on the last."""
        earlier = [*self.turn_rewards, *[0.0] * len(self.turns)][: max(len(self.turns) - 1, 0)]
        return [*earlier, (self.reward or 0.0) - sum(earlier)][: len(self.turns)]

    @property
    def length(self) -> int:
        """How many tokens were sampled."""
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return bool(self.turns) and self.turns[-1].finish_reason == "length"


@dataclass(frozen=True)
class Group:
    """The episodes of one draw. The same prompt drawn twice makes two groups."""

    draw: int
    prompt: Prompt
    episodes: tuple[Episode, ...]

    @property
    def flat(self) -> bool:
        """Whether no episode did better than another."""
        return len({episode.reward for episode in self.episodes} - {None}) < 2


@dataclass(frozen=True)
class Sampled:
    """One step's groups, and what can be said of those that were dropped on the way."""

    groups: list[Group]
    metrics: Mapping[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class HeadOutputs:
    """What a model is to say of each sampled token, beyond its log-probability and the entropy there."""

    top_k: int = 0  # Its own top-k ids, and their log-probabilities.
    ids: NDArray[int64] | None = None  # [N, K] Its log-probabilities of these.
    # The sum over the vocabulary of divergence(teacher's log-probabilities, its own), from a teacher in the trainer.
    divergence: Callable[[Tensor, Tensor], Tensor] | None = None
    teacher: str = ""  # For that: the teacher's role,
    teacher_turns: tuple[Turn, ...] = ()  # and the same turns, as the teacher reads them.
    temperature: float | None = None  # In place of the run's.
    experts: bool = False  # Whom its routers choose.


LOGPROBS_ONLY = HeadOutputs()


@dataclass(frozen=True)
class Batch:
    """The turns of one optimizer step, with a value in each column for each sampled token, turn after turn.

    The step's loss is the sum over tokens of `columns["weight"]` times the token's loss. The weights hold the
    denominator of the whole step, so no way of splitting the batch can change it.
    """

    turns: tuple[Turn, ...]
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Each is [N] or [N, K].
    ask: HeadOutputs = LOGPROBS_ONLY
    sources: tuple[str, ...] = ()  # Of each turn's prompt, for the driver's metrics.


@dataclass(frozen=True)
class Branch:
    """A run of consecutive tokens in a pack, which attend to their ancestors and, causally, to each other."""

    length: int
    path: NDArray[int64]  # Where the keys are, by position: the ancestors, then the branch's own `length` tokens.


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch: some of a batch's turns, packed so that each shared prefix stands once."""

    tokens: NDArray[int64]  # [T]
    positions: NDArray[int64]  # [T]
    branches: tuple[Branch, ...]  # They tile the T tokens, in order.
    sources: NDArray[int64]  # [P] The token whose output predicts the target.
    targets: NDArray[int64]  # [P] The id that was sampled there.
    places: NDArray[int64]  # [P] Which of the batch's N tokens that is.
    members: tuple[int, ...] = ()  # Which of the batch's turns it holds.
    paths: tuple[NDArray[int64], ...] = ()  # For each of those, where all the tokens that it reads are.
    experts: NDArray[int16] | None = None  # [T, layers, experts a token]
    images: ImageLayout | None = None  # `tokens` has their placeholders.


@dataclass(frozen=True)
class Scores(Generic[Values]):
    """What the head says of each sampled token: tensors inside a loss, arrays outside the trainer."""

    logprob: Values
    entropy: Values
    ids: Values | None = None  # [N, K] The ids of `HeadOutputs.top_k`.
    at_ids: Values | None = None  # [N, K] The log-probabilities of those, or of `HeadOutputs.ids`.
    divergence: Values | None = None
    value: Values | None = None  # Of a score head, at the token before. Its log-probabilities and entropy are 0.
    rerouted: Values | None = None  # Under replay: the share of layers whose router would have chosen otherwise.
    experts: tuple[NDArray[int16], ...] = ()  # For each turn, as in `Turn`.

    def columns(self) -> dict[str, Values]:
        """Those that have a value for each token."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "experts"}


@dataclass(frozen=True)
class Update:
    """What one optimizer step did."""

    loss: float
    grad_norm: float  # Before clipping. When it is not finite, the weights were left alone.
    lr: float
    scores: Scores[NDArray[Any]]  # [N], under the weights before the step.
    reported: Mapping[str, tuple[float, float]] = field(
        default_factory=dict
    )  # By the loss: a weighted sum, its weight.


@dataclass(frozen=True)
class Outcome:
    """What an algorithm made of one step's groups."""

    advantages: Sequence[Sequence[float | None]]  # By group, then by episode.
    metrics: Mapping[str, float | None]
    turn_advantages: Sequence[Sequence[Sequence[float] | None]] = ()  # The same, then by turn, if turns differ.


@dataclass(frozen=True)
class Service:
    """One replica of the engine."""

    name: str
    url: str
    state: Literal["starting", "up", "draining", "down"]  # It is up only while it serves verified weights.
    version: int | None
    load: int  # Open requests.
    model: str = ""
