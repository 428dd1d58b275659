"""What a back end supplies: a model on this rank that forests pass through."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from treadle.model.context import Context
from treadle.model.head import Head
from treadle.records import Forest
from treadle.trainer.budget import Budget, Remedy

# It is given the hidden states that predict this rank's pairs, and returns what to run the backward pass from, if any.
Finish = Callable[[Forest, Tensor, Head], Tensor | None]


class Body(Protocol):
    device: torch.device
    packs: bool  # Whether a forest's branches may have ancestors.
    budget: Budget  # Of a micro-batch.
    context: Context
    can_recompute: bool  # Whether activation checkpointing is off, and could be turned on.

    def most(self, count: int) -> int:
        """The largest of all the ranks' counts."""

    def run(self, forests: Sequence[Forest], finish: Finish) -> list[Tensor | None]:
        """`finish` is called for each in turn, on the ranks that hold the head. The ranks' gradients add up.

        Under router replay, it returns the experts that each forest's routers would themselves have chosen.
        """

    def economise(self, remedy: Remedy) -> bool:
        """Take it up after a pass that ran out of memory. False where that pass has left other ranks waiting."""

    def parameters(self) -> Iterable[Tensor]: ...

    def without_adapters(self) -> AbstractContextManager[Any]: ...
