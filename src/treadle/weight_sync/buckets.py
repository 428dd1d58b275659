"""Splits named tensors into buckets of a fixed size, and checksums them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.errors import InputError

ALIGNMENT = 64
_WORDS = 1024  # In one block of a checksum.


@dataclass(frozen=True)
class Spec:
    name: str  # As in the checkpoint.
    shape: tuple[int, ...]
    dtype: torch.dtype  # On the wire.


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
            if size - used < (row * rows if whole else row) and buckets[-1]:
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
