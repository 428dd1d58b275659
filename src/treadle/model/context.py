"""Context parallelism (Ulysses): each rank holds some of the tokens, and attends to all of them for some heads.

So any plan works unchanged. Shapes: T tokens, C ranks, H heads, D their width, P (source, target) pairs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.transfers import upload
from treadle.images import ImageLayout
from treadle.model.attention import Layer, Plan
from treadle.records import Branch, PackedBatch


@dataclass(frozen=True)
class ContextParallel:
    group: Any = None
    rank: int = 0
    size: int = 1
    multiple: int = 1  # What each rank's number of tokens must be a multiple of.

    def padded(self, packed: PackedBatch) -> PackedBatch:
        """Pad a micro-batch to divide evenly among the ranks, with one more branch that predicts nothing."""
        count = len(packed.tokens)
        extra = -count % (self.size * self.multiple)
        if not extra:
            return packed
        grown: dict[str, Any] = {
            name: _repeat_first(getattr(packed, name), extra) for name in ("tokens", "positions", "experts")
        }
        if packed.images:
            grown["images"] = ImageLayout.joined([packed.images, ImageLayout.text(np.zeros(extra, np.int64))])
        return replace(packed, branches=(*packed.branches, Branch(extra, count + np.arange(extra))), **grown)

    def own(self, packed: PackedBatch) -> slice:
        """This rank's tokens of a padded micro-batch."""
        each = len(packed.tokens) // self.size
        return slice(self.rank * each, (self.rank + 1) * each)

    def pairs(self, packed: PackedBatch) -> NDArray[np.int64]:
        """The indices of the (source, target) pairs whose source token is on this rank."""
        own = self.own(packed)
        return np.flatnonzero((own.start <= packed.sources) & (packed.sources < own.stop))

    def plan(self, plan: Plan) -> Plan:
        return plan if self.size == 1 else _UlyssesPlan(plan, self)

    def join(self, values: Tensor, packed: PackedBatch) -> Tensor:
        """Gather a value for each of this rank's pairs into one for each of all P. Only its own have a gradient."""
        if self.size == 1:
            return values
        pairs = upload(self.pairs(packed), values.device)
        ours = values.new_zeros(len(packed.sources), *values.shape[1:]).index_copy(0, pairs, values)
        total = ours.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (ours - ours.detach())

    def gather(self, values: Tensor) -> Tensor:
        """All-gather a value for each of this rank's tokens into one for each of all T."""
        if self.size > 1:
            parts = [torch.empty_like(values) for _ in range(self.size)]
            dist.all_gather(parts, values.contiguous(), self.group)
            return torch.cat(parts)
        return values


NO_CONTEXT_PARALLEL = ContextParallel()


def _repeat_first(values: NDArray[Any] | None, count: int) -> NDArray[Any] | None:
    return None if values is None else np.concatenate([values, values[:1].repeat(count, axis=0)])


@dataclass(frozen=True)
class _UlyssesPlan:
    plan: Plan
    context: ContextParallel

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        size, group = self.context.size, self.context.group
        if (repeats := size // math.gcd(key.shape[1], size)) > 1:  # The KV heads do not divide among the ranks.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.chunk(size)[self.context.rank])
        # [T/C, H, D] to [C, T/C, H/C, D], which the all-to-all makes [T, H/C, D].
        query, key, value = (
            _AllToAll.apply(it.unflatten(1, (size, -1)).transpose(0, 1), group).flatten(0, 1)
            for it in (query, key, value)
        )
        output = self.plan.attend(query, key, value, layer).unflatten(0, (size, -1))
        return _AllToAll.apply(output, group).transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """An all-to-all over the first dimension, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None
