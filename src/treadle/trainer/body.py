"""What a back end supplies: a model on this rank that forests pass through."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.model.context import Context
from treadle.model.head import Head
from treadle.records import Forest
from treadle.trainer.budget import Budget

# It is given the hidden states that predict this rank's pairs, and returns what to run the backward pass from, if any.
Finish = Callable[[Forest, Tensor, Head], Tensor | None]


class Body(Protocol):
    device: torch.device
    packs: bool  # Whether a forest's branches may have ancestors.
    budget: Budget  # Of a micro-batch.
    context: Context

    def most(self, count: int) -> int:
        """The largest of all the ranks' counts."""

    def run(self, forests: Sequence[Forest], finish: Finish) -> list[NDArray[np.int16] | None]:
        """`finish` is called for each in turn, on the ranks that hold the head. The ranks' gradients add up.

        Under router replay, it returns the experts that each forest's routers would themselves have chosen.
        """

    def parameters(self) -> Iterable[Tensor]: ...

    def without_adapters(self) -> AbstractContextManager[Any]: ...
