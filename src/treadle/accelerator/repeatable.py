"""Deterministic backward passes. By default, threads add up gradients in whatever order they arrive."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.transfers import upload


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Use deterministic algorithms. An operation in a user's loss that has none gets a warning, and not an error."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        settings.fill_uninitialized_memory = fills


def insist(output: Tensor) -> Tensor:
    """Make a CUDA attention kernel's backward pass deterministic, which it is in torch's "error" mode alone."""
    if output.grad_fn is not None and torch.is_deterministic_algorithms_warn_only_enabled():
        output.grad_fn.register_prehook(lambda *_: torch.set_deterministic_debug_mode("error"))
        output.grad_fn.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))
    return output


class Gather:
    """`index_select` of rows. The gradients of a row that is taken many times are added in order, and in fp32."""

    def __init__(self, rows: NDArray[np.int64], device: torch.device) -> None:
        self._rows, self._device = rows, device
        self.index = upload(rows, device)

    def __call__(self, source: Tensor) -> Tensor:
        if source.requires_grad and len(self._rows):
            return _Gather.apply(source, self)
        return source.index_select(0, self.index)

    @functools.cached_property
    def takers(self) -> tuple[Tensor, Tensor]:
        """The output rows sorted by source row, and the offset of each source row's, up to the last one taken."""
        counts = np.bincount(self._rows)
        return upload(self._rows.argsort(kind="stable"), self._device), upload(counts.cumsum() - counts, self._device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, gather: Gather) -> Tensor:
        ctx.gather, ctx.shape = gather, source.shape
        return source.index_select(0, gather.index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        places, starts = ctx.gather.takers
        sums = F.embedding_bag(places, grad.flatten(1).contiguous(), starts, mode="sum")
        if missing := ctx.shape[0] - len(sums):
            sums = F.pad(sums, (0, 0, 0, missing))
        return sums.view(ctx.shape), None
