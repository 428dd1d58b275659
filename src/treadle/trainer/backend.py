"""What a back end supplies: a model that micro-batches pass through, an optimizer, and their tensors by name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.checkpoint.export import Specs
from treadle.checkpoint.tensors import Shard
from treadle.compat.torch import wrap_forward
from treadle.model.context import ContextParallel
from treadle.model.head import Head
from treadle.records import PackedBatch
from treadle.trainer.budget import Budget, Remedy

# It is given the hidden states that predict this rank's pairs, and returns what to run the backward pass from, if any.
Finish = Callable[[PackedBatch, Tensor, Head], Tensor | None]
Stream = Iterator[tuple[str, Tensor]]


class ModelBackend(Protocol):
    device: torch.device
    packs: bool  # Whether a micro-batch's branches may have ancestors.
    budget: Budget  # Of a micro-batch.
    context: ContextParallel
    can_recompute: bool  # Whether activation checkpointing is off, and could be turned on.

    def most(self, count: int) -> int:
        """The largest of all the ranks' counts."""

    def run(self, micro_batches: Sequence[PackedBatch], finish: Finish) -> list[Tensor | None]:
        """`finish` is called for each in turn, on the ranks that hold the head. The ranks' gradients add up.

        Under router replay, it returns the experts that each micro-batch's routers would themselves have chosen.
        """

    def reduce_memory(self, remedy: Remedy) -> bool:
        """Take it up after a pass that ran out of memory. False where that pass has left other ranks waiting."""

    def parameters(self) -> Iterable[Tensor]: ...

    def without_adapters(self) -> AbstractContextManager[Any]: ...


def recompute(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        wrap_forward(layer, _checkpointed)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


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
