"""Sending only the elements that changed. Each rank finds those of its own shards, so nothing whole is gathered.

An element's position counts through all the tensors, end to end. Values are compared and sent as their bits.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.weight_sync.buckets import Spec, WeightSlice

CHANGE_BYTES = 32  # Of a bucket, for each change. That is more than it ever takes, and leaves room to decode it.
DENSE = 1 / 4  # Where more than this share of a rank's elements changed, everything is sent,
FEW = 1 << 16  # unless they are still this few.
_BLOCK_BITS = 15  # A position travels as an int16 within its block.
_MIX = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Changes = tuple[Tensor, Tensor]  # Positions, and the bits of the new values.


class Positions:
    """Where each tensor's elements are, among all."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs
        self.starts = list(itertools.accumulate((math.prod(spec.shape) for spec in specs), initial=0))

    def checksum(self, number: int, tile: WeightSlice, bits: Tensor) -> Tensor:
        """Each element times an odd number that depends on its place. So the sums of shards add up to the whole's."""
        for axis in reversed(range(bits.ndim)):
            first = self.starts[number] + tile.offsets[axis] + (axis << 48)
            mixed = torch.arange(first, first + bits.shape[axis], device=bits.device) * _MIX
            bits = (bits * ((mixed ^ (mixed >> 29)) * _MIX | 1)).sum(-1)
        return bits

    def checksum_of(self, slices: Mapping[str, WeightSlice], device: torch.device) -> int:
        total = torch.zeros((), dtype=torch.int64, device=device)
        for number, spec in enumerate(self.specs):
            for tile in slices[spec.name].tiles(device) if spec.name in slices else ():
                total += self.checksum(number, tile, _bits(tile, spec, device))
        return int(total)

    def apply(self, changes: Changes, targets: Mapping[str, WeightSlice]) -> None:
        """Write those that lie in the targets. The positions are in order."""
        positions, bits = changes
        first, last = (bisect.bisect_right(self.starts, int(positions[at])) - 1 for at in (0, -1))
        starts = torch.tensor(self.starts[first : last + 2], device=positions.device)
        ranges = itertools.pairwise(torch.searchsorted(positions, starts).tolist())
        for number, (start, end) in enumerate(ranges, first):
            spec = self.specs[number]
            if start < end:
                _scatter(
                    targets[spec.name], positions[start:end] - self.starts[number], bits[start:end].view(spec.dtype)
                )


def _bits(tile: WeightSlice, spec: Spec, device: torch.device) -> Tensor:
    assert tile.view is not None
    return tile.view.to(device, spec.dtype).view(_INTEGERS[spec.dtype.itemsize])


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _scatter(target: WeightSlice, places: Tensor, values: Tensor) -> None:
    if target.view is None:
        return
    view, shape, offsets = torch.atleast_1d(target.view), target.shape or (1,), target.offsets or (0,)
    axes = zip(_strides(shape), shape, offsets, strict=True)
    indices = torch.stack([places // stride % size - offset for stride, size, offset in axes])
    if view.shape != shape:
        inside = ((indices >= 0) & (indices < indices.new_tensor(view.shape)[:, None])).all(0)
        indices, values = indices[:, inside], values[inside]
    view[tuple(indices.to(view.device))] = values.to(view.device, view.dtype)


def encode(changes: Changes) -> tuple[Tensor, dict[str, int]]:
    """The bytes, and what `decode` must be told of them."""
    positions, bits = changes
    blocks, counts = torch.unique_consecutive(positions >> _BLOCK_BITS, return_counts=True)
    within = (positions & ((1 << _BLOCK_BITS) - 1)).to(torch.int16)
    data = torch.cat([it.view(torch.uint8) for it in (blocks, counts, within, bits)])
    return data, {"blocks": len(blocks), "count": len(positions), "itemsize": bits.itemsize}


def decode(data: Tensor, blocks: int, count: int, itemsize: int) -> Changes:
    numbers, counts, within, bits = data.split([8 * blocks, 8 * blocks, 2 * count, itemsize * count])
    starts = (numbers.view(torch.int64) << _BLOCK_BITS).repeat_interleave(counts.view(torch.int64), output_size=count)
    return starts + within.view(torch.int16), bits.clone().view(_INTEGERS[itemsize])  # The copy is aligned.


@dataclass(frozen=True)
class Delta:
    own: Sequence[Sequence[Changes]]  # This rank's, by tensor.
    counts: Sequence[int]  # Of all the ranks' changes, by tensor.
    checksum: int  # Of all the new weights.


class Baseline:
    """This rank's shards as they were last sent, in host memory. All the trainer's ranks make every call together."""

    def __init__(self, specs: Sequence[Spec], owned: Iterable[tuple[str, WeightSlice]], device: torch.device) -> None:
        numbers = {spec.name: number for number, spec in enumerate(specs)}
        self._positions, self._specs, self._device = Positions(specs), specs, device
        self._tiles = [(numbers[name], tile) for name, shard in owned for tile in shard.tiles(device)]
        self._sent: list[Tensor] = []

    def reset(self) -> None:
        self._sent = []
        self._sent = [_bits(tile, self._specs[n], self._device).to("cpu", copy=True) for n, tile in self._tiles]

    def advance(self) -> Delta | None:
        """What has changed since the last call. None if that is so much that everything had better be sent."""
        own: list[list[Changes]] = [[] for _ in self._specs]
        allowed = max(DENSE * sum(sent.numel() for sent in self._sent), FEW)
        checksum = torch.zeros((), dtype=torch.int64, device=self._device)
        for (number, tile), sent in zip(self._tiles, self._sent, strict=True):
            bits = _bits(tile, self._specs[number], self._device)
            if allowed >= 0:
                indices = (bits != sent.to(self._device)).nonzero(as_tuple=True)
                axes = zip(indices, tile.offsets, _strides(tile.shape), strict=True)
                places = torch.stack([(index + offset) * stride for index, offset, stride in axes]).sum(0)
                own[number].append((places + self._positions.starts[number], bits[indices]))
                allowed -= len(places)
                checksum += self._positions.checksum(number, tile, bits)
            sent.copy_(bits)
        total, dense, *counts = self._summed([int(checksum), allowed < 0, *map(_count, own)])
        return None if dense else Delta(own, counts, total)

    def gather(self, delta: Delta, limit: int, everywhere: bool) -> Iterator[Changes]:
        """All the ranks' changes, about `limit` at a time. Unless `everywhere`, only rank 0 gets any."""
        parts = list(self._parts(delta, limit))
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        own_counts = [len(positions) for positions, _ in parts]
        counts = self._summed([own_counts if it == rank else [0] * len(parts) for it in range(size)])
        for part, by_rank in zip(parts, zip(*counts, strict=True), strict=True):
            positions, bits = (_joined(it, by_rank, everywhere) for it in part) if size > 1 else part
            order = positions.argsort()
            yield from ((positions[some], bits[some]) for some in order.split(limit) if len(some))

    def _parts(self, delta: Delta, limit: int) -> Iterator[Changes]:
        """This rank's share of each gather. Every rank has as many."""
        for numbers in _runs(self._specs, delta.counts, limit):
            dtype = _INTEGERS[self._specs[numbers[0]].dtype.itemsize]
            nothing = tuple(torch.empty(0, dtype=it, device=self._device) for it in (torch.int64, dtype))
            columns = zip(nothing, *(it for number in numbers for it in delta.own[number]), strict=True)
            gathers = math.ceil(sum(delta.counts[number] for number in numbers) / limit)
            positions, bits = (torch.cat(column).tensor_split(gathers) for column in columns)
            yield from zip(positions, bits, strict=True)

    def _summed(self, values: list[Any]) -> list[Any]:
        tensor = torch.tensor(values, dtype=torch.int64, device=self._device)
        if dist.is_initialized() and tensor.numel():
            dist.all_reduce(tensor)
        return tensor.tolist()


def _count(changes: Iterable[Changes]) -> int:
    return sum(len(positions) for positions, _ in changes)


def _runs(specs: Sequence[Spec], counts: Sequence[int], limit: int) -> Iterator[list[int]]:
    """The tensors that changed, in runs of one item size. A run has at most `limit` changes, or is one tensor."""
    run, used = list[int](), 0
    for number, count in enumerate(counts):
        if run and count and (used + count > limit or specs[number].dtype.itemsize != specs[run[0]].dtype.itemsize):
            yield run
            run, used = [], 0
        if count:
            run.append(number)
            used += count
    if run:
        yield run


def _joined(own: Tensor, counts: Sequence[int], everywhere: bool) -> Tensor:
    """The ranks' values end to end, on rank 0. Each sends only its own."""
    first, nothing = dist.get_rank() == 0, [0] * len(counts)
    joined = own.new_empty(sum(counts) if first or everywhere else 0)
    data, sizes = joined.view(torch.uint8), [count * own.itemsize for count in counts]
    arriving, leaving = sizes if first else nothing, [own.nbytes, *nothing[1:]]
    dist.all_to_all_single(data if first else data[:0], own.view(torch.uint8), arriving, leaving)
    if everywhere:
        dist.broadcast(data, 0)
    return joined
