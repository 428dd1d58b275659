"""Named tensors cut into checksummed buckets of a fixed size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.accelerator.device import tile_elements
from treadle.errors import InputError

ALIGNMENT = 64
_WORDS = 1024  # In one block of a checksum.


@dataclass(frozen=True)
class Spec:
    name: str  # As in the checkpoint.
    shape: tuple[int, ...]
    dtype: torch.dtype  # On the wire.
    adapter: bool = False  # Adapters have buckets of their own.


@dataclass(frozen=True)
class Piece:
    """Some rows of a tensor, at some offset in a bucket."""

    spec: Spec
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + (self.stop - self.start) * _row_bytes(self.spec)

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.ndim and self.stop - self.start == len(tensor):
            return tensor
        return torch.atleast_1d(tensor)[self.start : self.stop]

    def inside(self, bucket: Tensor) -> Tensor:
        return bucket[self.offset : self.end].view(self.spec.dtype).view(self.stop - self.start, *self.spec.shape[1:])


def _row_bytes(spec: Spec) -> int:
    return math.prod(spec.shape[1:]) * spec.dtype.itemsize


@dataclass(frozen=True)
class WeightSlice:
    """The box of a tensor that a worker holds, if it holds any."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()
    view: Tensor | None = None
    divided: bool = False  # Whether the ranks of a replica each hold other elements. Otherwise each holds all.

    @classmethod
    def whole(cls, tensor: Tensor) -> "WeightSlice":
        return cls(tuple(tensor.shape), (0,) * tensor.ndim, tensor)

    def rows(self, piece: Piece) -> Tensor:
        """Those that it has of a piece's."""
        assert self.view is not None
        top = self.offsets[0] if self.shape else 0
        return torch.atleast_1d(self.view)[max(piece.start - top, 0) : max(piece.stop - top, 0)]

    def overlap(self, piece: Piece, received: Tensor) -> tuple[Tensor, Tensor] | None:
        """Of the view, and of a piece's rows."""
        if self.view is None or not len(ours := self.rows(piece)):
            return None
        top, *others = self.offsets or (0,)
        starts = zip((max(top - piece.start, 0), *others), ours.shape, strict=True)
        return ours, received[tuple(slice(start, start + size) for start, size in starts)]

    def tiles(self, device: torch.device) -> Iterator["WeightSlice"]:
        """Runs of its rows that are small enough for temporaries on that device. A scalar becomes one row."""
        if self.view is None or not self.view.numel():
            return
        view, (top, *others) = torch.atleast_1d(self.view), self.offsets or (0,)
        rows = max(tile_elements(device) // 4 // view[0].numel(), 1)
        for start in range(0, len(view), rows):
            yield WeightSlice(self.shape or (1,), (top + start, *others), view[start : start + rows])


def cut(specs: Iterable[Spec], size: int, whole: bool = False) -> list[list[Piece]]:
    """The pieces in each bucket of `size` bytes. Sender and receiver both work this out.

    With `whole` no tensor is divided, and one that is larger than `size` has a bucket to itself.
    """
    buckets: list[list[Piece]] = [[]]
    used = 0
    for spec in specs:
        row = _row_bytes(spec)
        if row > size and not whole:
            raise InputError(f"sync.bucket_mb is too small: one row of {spec.name} takes {row / 2**20:.2f} MB.")
        start, rows = 0, spec.shape[0] if spec.shape else 1
        while start < rows:
            full = size - used < (row * rows if whole else row)
            if buckets[-1] and (full or spec.adapter != buckets[-1][0].spec.adapter):
                buckets.append([])
                used = 0
            stop = rows if whole else min(rows, start + max(size - used, 0) // max(row, 1))
            piece = Piece(spec, start, stop, used)
            buckets[-1].append(piece)
            start, used = piece.stop, -(-piece.end // ALIGNMENT) * ALIGNMENT
    return buckets


def checksum(tensor: Tensor) -> Tensor:
    """An int64 of the exact bits, made on the tensor's device. Any changed word, or blocks out of place, changes it."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // (8 * _WORDS) * (8 * _WORDS)
    sums = torch.cat([data[:whole].view(torch.int64).view(-1, _WORDS).sum(1), data[whole:].long()])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum()
