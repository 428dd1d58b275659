"""Whole tensors from the ranks' shards. Each rank sends only what it owns, and every rank receives all."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.checkpoint.tensors import Shape, Shard
from treadle.model.names import within_box
from treadle.trainer.backend import Stream

GROUP_BYTES = 64 << 20  # Small tensors travel together, up to this size.
Wanted = tuple[str, Shape, torch.dtype]


class Gatherer:
    """All ranks make it at once, and ask it for the same tensors."""

    def __init__(self, shards: Iterable[Shard], device: torch.device) -> None:
        owned = [shard for shard in shards if shard.saved]
        self._device = device
        self._owned = {(shard.name, shard.offsets): shard.tensor for shard in owned}
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, [(it.name, it.offsets, tuple(it.tensor.shape)) for it in owned])
        self._boxes: defaultdict[str, list[tuple[int, Shape, Shape]]] = defaultdict(list)  # Owner, offsets and sizes.
        for rank, boxes in enumerate(everyones):
            for name, offsets, sizes in boxes:
                self._boxes[name].append((rank, offsets, sizes))

    def stream(self, wanted: Iterable[Wanted]) -> Stream:
        for group in _groups(wanted):
            yield from self._gather(group).items()

    def _gather(self, group: Sequence[Wanted]) -> dict[str, Tensor]:
        wholes = {name: torch.empty(shape, dtype=dtype, device=self._device) for name, shape, dtype in group}
        by_owner = defaultdict(list)
        for name, whole in wholes.items():
            assert sum(math.prod(sizes) for *_, sizes in self._boxes[name]) == whole.numel(), name
            for owner, offsets, sizes in self._boxes[name]:
                by_owner[owner].append(((name, offsets), within_box(whole, offsets, sizes)))
        for owner, boxes in sorted(by_owner.items()):
            lengths = [view.numel() for _, view in boxes]
            flat = boxes[0][1].new_empty(sum(lengths))
            places = [
                (key, view, it.view(view.shape)) for (key, view), it in zip(boxes, flat.split(lengths), strict=True)
            ]
            if owner == dist.get_rank():
                for key, _, place in places:
                    place.copy_(self._owned[key])
            dist.broadcast(flat.view(torch.uint8), owner)
            for _, view, place in places:
                view.copy_(place)
        return wholes


def _groups(wanted: Iterable[Wanted]) -> Iterator[list[Wanted]]:
    """Runs of one dtype."""
    group, used = list[Wanted](), 0
    for name, shape, dtype in wanted:
        size = math.prod(shape) * dtype.itemsize
        if group and (used + size > GROUP_BYTES or dtype != group[0][2]):
            yield group
            group, used = [], 0
        group.append((name, shape, dtype))
        used += size
    if group:
        yield group
