"""What the parts ask of each other. `launch` picks the implementations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from treadle.records import (
    LOGPROBS_ONLY,
    Batch,
    Episode,
    Group,
    HeadOutputs,
    Prompt,
    Request,
    Scores,
    Service,
    Turn,
    Update,
)
from treadle.system.urls import Location

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    LossResult = Tensor | tuple[Tensor, Mapping[str, Tensor | float]]


class Engine(Protocol):
    """Samples tokens. All calls come from one event loop."""

    async def generate(self, request: Request) -> Turn:
        """Join the running batch. Requests made in one pass of the event loop join together. Cancelling aborts."""

    async def abort(self, request_id: str) -> None:
        """End a request early: it returns what it has so far. An unknown id is ignored."""

    async def flush(self) -> None:
        """Forget every cached prefix and give the cache's memory back."""


class Replicas(Engine, Protocol):
    async def services(self) -> list[Service]: ...


class WeightSync(Protocol):
    """Hands the weights, and any device that they share, between the trainer and the engines."""

    def release(self) -> None:
        """Make way for the trainer."""

    def publish(self, version: int) -> None:
        """Have the engines serve the trainer's weights, and nothing that was computed from older ones."""


class Grader(Protocol):
    async def __call__(self, prompt: Prompt, episode: Episode) -> Episode:
        """Add the scores of the rewards that take one episode at a time."""

    async def together(self, group: Group, evaluating: bool = False) -> Group:
        """Add those of the rewards that take a group."""

    def finish(self, groups: Sequence[Group], evaluating: bool = False) -> list[Group]:
        """Add those of the rewards that are roles, which take all the groups at once. It waits for their workers."""


class Environment(Protocol):
    async def __call__(self, prompt: Prompt, template: Request) -> Episode:
        """Play one episode. Each turn is sampled as `template.for_turn` says."""


EPISODES_ONLY = "/episode"  # Before a route of the gateway, this has it take no key but an episode's.


class Sessions(Protocol):
    """The gateway, as an episode sees it."""

    url: str

    def episode(self, session: Any) -> AbstractContextManager[str]:
        """Gives a key whose calls are recorded in a `chat.conversation.Session`, until the block ends."""


class Scorer(Protocol):
    """A model that says how likely it finds the sampled tokens."""

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        """A value for each sampled token, turn after turn."""


class Loss(Protocol):
    def __call__(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> LossResult:
        """The loss of each token of a micro-batch, with any metrics. It sees whole turns, and never logits."""


class Learner(Scorer, Protocol):
    """The model in training, with its optimizer. It knows no algorithm."""

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        """Take one optimizer step, even for an empty batch. `step` counts from 1 and sets the learning rate."""

    def export(self, folder: Path, adapter: bool = False) -> None:
        """Write the weights' files of a Hugging Face model, with any adapter merged in, or the adapter alone."""


class State(Protocol):
    """A trainer's weights and optimizer, on their way to and from a checkpoint."""

    def prepare(self) -> None:
        """Get the memory for the copy ready, so that the first `stage` takes no longer than the others."""

    def stage(self) -> None:
        """Copy them, so that training can go on."""

    def write(self, folder: Location, seconds: float, silence: float, storage: bytes | None) -> None:
        """Write that copy durably, or raise. It is called from another thread, while the trainer works or sleeps."""

    def stop_writing(self) -> None:
        """End the writers. The next write starts new ones."""

    def load(self, folder: Location, storage: bytes | None) -> str | None:
        """Returns what is corrupt, if anything is. The trainer is then of no use until another load."""
