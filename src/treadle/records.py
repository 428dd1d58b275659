"""The data that moves between the parts, in the order that it flows. Tokens travel, never text.

Shapes: N counts the sampled tokens of a batch, T the tokens of a forest, and P its (source, target) pairs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from numpy import float32, int64
    from numpy.typing import NDArray

Ids = tuple[int, ...]
Message = dict[str, Any]
FinishReason = Literal["stop", "length", "abort"]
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


@dataclass(frozen=True)
class Position:
    """How far a run has got through its endless series of draws."""

    cursor: int = 0  # The first that has never been drawn.
    pending: tuple[int, ...] = ()  # Drawn, and not yet trained on.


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


@dataclass(frozen=True)
class Turn:
    """What an engine sampled for one request, with the whole context that it was sampled in."""

    context: Ids
    ids: Ids  # The token that stopped the turn is the last of them.
    logprobs: tuple[float, ...]  # For each id: at the request's temperature (1 if greedy), before top-p and top-k.
    versions: tuple[int, ...]  # For each id: how many steps the weights had been trained.
    finish_reason: FinishReason


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt. Its turns form a token tree: they share whatever prefix they have in common."""

    turns: tuple[Turn, ...]
    reward: float | None = None  # None leaves the episode out of the advantages and the loss.
    scores: Mapping[str, float | None] = field(default_factory=dict)  # By reward, unweighted.
    failures: Mapping[str, str] = field(default_factory=dict)  # By reward: a traceback, or what else went wrong.

    @property
    def length(self) -> int:
        """How many tokens were sampled."""
        return sum(len(turn.ids) for turn in self.turns)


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
class Batch:
    """The turns of one optimizer step, with a value in each column for each sampled token, turn after turn.

    The step's loss is the sum over tokens of `columns["weight"]` times the token's loss. The weights hold the
    denominator of the whole step, so no way of splitting the batch can change it.
    """

    turns: tuple[Turn, ...]
    columns: Mapping[str, NDArray[float32]] = field(default_factory=dict)  # Each is [N].


@dataclass(frozen=True)
class Branch:
    """A run of consecutive tokens in a pack, which attend to their ancestors and, causally, to each other."""

    length: int
    path: NDArray[int64]  # Where the keys are, by position: the ancestors, then the branch's own `length` tokens.


@dataclass(frozen=True)
class Forest:
    """A micro-batch: some of a batch's turns, packed so that each shared prefix stands once."""

    tokens: NDArray[int64]  # [T]
    positions: NDArray[int64]  # [T]
    branches: tuple[Branch, ...]  # They tile the T tokens, in order.
    sources: NDArray[int64]  # [P] The token whose output predicts the target.
    targets: NDArray[int64]  # [P] The id that was sampled there.
    places: NDArray[int64]  # [P] Which of the batch's N tokens that is.


@dataclass(frozen=True)
class Scores(Generic[Values]):
    """What the head says of each sampled token: tensors inside a loss, arrays outside the trainer."""

    logprob: Values
    entropy: Values  # Without gradient.


@dataclass(frozen=True)
class Update:
    """What one optimizer step did."""

    loss: float
    grad_norm: float  # Before clipping. When it is not finite, the weights were left alone.
    lr: float
    scores: Scores[NDArray[float32]]  # [N], under the weights before the step.


@dataclass(frozen=True)
class Outcome:
    """What an algorithm made of one step's groups."""

    advantages: list[list[float | None]]  # By group, then by episode.
    metrics: Mapping[str, float]
