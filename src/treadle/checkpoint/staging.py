"""The copy of a rank's state that its writer reads. Making it is all that a save costs the training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from treadle.checkpoint.tensors import Shape, Shard
from treadle.devices.accelerator import synchronize
from treadle.devices.shared_buffer import SharedBuffer

_ALIGNMENT = 64


@dataclass(frozen=True)
class Staged:
    """Where a `Shard` lies in the staging buffer."""

    name: str
    shape: Shape
    offsets: Shape
    sizes: Shape
    dtype: torch.dtype
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Job:
    folder: Path  # Its name is used once, so it also names this save's process group.
    staged: list[Staged]
    seconds: float
    rank: int
    size: int


class Staging:
    """One buffer, used for every save."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.staged: list[Staged] = []
        for shard in shards:
            start = -(-self.staged[-1].end // _ALIGNMENT) * _ALIGNMENT if self.staged else 0
            self.staged.append(
                Staged(shard.name, shard.shape, shard.offsets, (*shard.tensor.shape,), shard.tensor.dtype, start)
            )
        self._device = shards[0].tensor.device
        self.buffer = SharedBuffer(self.staged[-1].end, self._device)
        self._places = [self.buffer.bytes[it.start : it.end].view(it.dtype).view(it.sizes) for it in self.staged]

    @torch.no_grad()
    def copy(self, shards: Sequence[Shard]) -> None:
        for place, shard in zip(self._places, shards, strict=True):
            place.copy_(shard.tensor, non_blocking=True)
        synchronize(self._device)
