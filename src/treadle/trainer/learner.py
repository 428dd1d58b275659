"""The model in training: a batch and a loss go in, and the weights move. A back end supplies its parts."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.offload import Offload
from treadle.accelerator.repeatable import repeatable
from treadle.accelerator.transfers import Download, upload
from treadle.checkpoint.export import Specs, write_adapter, write_weights
from treadle.checkpoint.tensors import Shard
from treadle.config.schema import OptimizerConfig
from treadle.errors import InputError
from treadle.protocols import Loss
from treadle.records import LOGPROBS_ONLY, Batch, HeadOutputs, PackedBatch, Scores, Turn, Update
from treadle.trainer.scorer import LocalScorer

Stream = Iterator[tuple[str, Tensor]]
LazyResult = Callable[[], tuple[float, Scores[NDArray[Any]]]]  # Waits for the loss and the scores.


class Optimizer(Protocol):
    """An optimizer on fp32 master weights."""

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""

    def allocate_gradients(self) -> None:
        """Before the passes of an update."""

    def zero_grad(self) -> None: ...

    def state(self) -> list[Tensor]:
        """The masters and moments, other than the model's own parameters. No pass reads them."""

    def buffers(self) -> list[Tensor]:
        """What it keeps for gradients. Between two updates, their contents do not matter."""

    def loaded(self) -> None:
        """After its shards have been overwritten."""


class NamedTensors(Protocol):
    """A learner's tensors under the names that they have on disk, so that neither layout nor back end shows."""

    first: bool  # Whether this rank writes the files.

    def shards(self) -> list[Shard]:
        """This rank's part of all that training changes."""

    def served(self) -> tuple[Specs, Stream]:
        """The model in the compute precision, with any adapters merged in. All ranks must read the whole stream."""

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        """The same from the master weights, or else the adapters alone."""


@dataclass
class LocalLearner:
    scorer: LocalScorer
    optimizer: Optimizer
    state: NamedTensors
    schedule: OptimizerConfig
    steps: int
    offloads: bool  # Whether the optimizer's state is in host memory, other than inside `resident`.

    def __post_init__(self) -> None:
        self._offload = Offload(keep=True)
        self._send_away()

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        """Around whatever touches the optimizer's state."""
        self._offload.restore()
        try:
            yield
        finally:
            self._send_away()

    def _send_away(self) -> None:
        if self.offloads:
            self._offload.release(self.optimizer.state())

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        return self.scorer.score(turns, ask)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        """The host waits once, for the gradient's norm. By then the loss and the scores have arrived."""
        with torch.enable_grad():
            result = self.scorer.fitting(batch.turns, lambda: self.backward(batch, loss), self.optimizer.zero_grad)
        with self.resident():
            norm = self.optimizer.step(lr := learning_rate(self.schedule, step, self.steps))
        value, scores = result()
        return Update(value, norm, lr, scores)

    def backward(self, batch: Batch, loss: Loss) -> LazyResult:
        """Add the batch's gradient to the master weights' own."""
        self.optimizer.allocate_gradients()
        total = torch.zeros((), dtype=torch.float64, device=self.scorer.backend.device)

        def weighted(packed: PackedBatch, scores: Scores[Tensor]) -> Tensor:
            total.add_((value := _weighted(loss, scores, batch, packed)).detach())
            return value

        with torch.enable_grad(), repeatable():
            scores = self.scorer.run(batch.turns, batch.ask, weighted)
        summed = Download(total)
        return lambda: (float(summed.arrays()[0]), scores())

    def export(self, folder: Path, adapter: bool = False) -> None:
        """In fp32, because the updates of a short run are smaller than bf16 can show."""
        with self.resident():
            self._export(folder, adapter)

    def _export(self, folder: Path, adapter: bool) -> None:
        specs, tensors = self.state.exact(adapter)
        specs = {
            name: (shape, torch.float32 if kind.is_floating_point else kind) for name, (shape, kind) in specs.items()
        }
        try:
            if self.state.first:
                (write_adapter if adapter else write_weights)(folder, specs, lambda _: next(tensors)[1])
        finally:
            for _ in tensors:  # Every rank takes part in every gather, even after a full disk.
                pass


def _weighted(loss: Loss, scores: Scores[Tensor], batch: Batch, packed: PackedBatch) -> Tensor:
    if not packed.members:  # Padding, which a user's loss need not expect.
        return scores.logprob.sum()
    device = scores.logprob.device
    columns = {name: upload(all[packed.places], device) for name, all in batch.columns.items()}
    values = loss(scores, columns)
    if (shape := getattr(values, "shape", None)) != scores.logprob.shape:
        raise InputError(f"A loss returns a value for each token, but this one gave {shape} for {len(packed.places)}.")
    return (values * columns["weight"]).sum()


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 1. The fall would reach `min_lr` just after the last step, so no step has a rate of 0."""
    warmup = math.ceil(round(config.warmup * steps, 6) if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.min_lr + (config.lr - config.min_lr) * left
