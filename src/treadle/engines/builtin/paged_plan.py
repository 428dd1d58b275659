"""Attention for one pass of the paged runner: the KV cache, and how a pass is cut into the kernel's tiles."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.choice import Results, noise
from treadle.accelerator.device import release_device_memory
from treadle.accelerator.kernels import paged_attention
from treadle.accelerator.kernels.paged_attention import Tiles
from treadle.accelerator.transfers import upload
from treadle.model.attention import Layer, TreePlan
from treadle.model.policy import SeenAttention
from treadle.records import Branch

# The rows of a matmul in which several queries read the same keys, by item size. A query has a row for each head.
TILE_ROWS = {2: 64, 4: 32}


class KVCache:
    """The paged KV cache. It can be reallocated, and `addresses` says where it is. A spare last slot takes padding."""

    def __init__(self, layers: Sequence[SeenAttention], capacity: int, like: Tensor) -> None:
        self.layers, self.spare = layers, capacity
        self.addresses = torch.zeros(len(layers), 2, dtype=torch.int64, device=like.device)
        self.tile_queries = max(1, TILE_ROWS[like.itemsize] // max(seen.heads // seen.key[0] for seen in layers))
        self._dtype = like.dtype
        self._tensors: list[Tensor] = []

    def allocate(self) -> None:
        if self._tensors:
            return
        device = self.addresses.device
        release_device_memory(device)
        shapes = [shape for seen in self.layers for shape in (seen.key, seen.value)]
        self._tensors = [torch.empty(self.spare + 1, *shape, dtype=self._dtype, device=device) for shape in shapes]
        self.addresses.copy_(upload(np.array([it.data_ptr() for it in self._tensors]).reshape(-1, 2), device))

    def by_layer(self) -> list[tuple[Tensor, Tensor]]:
        """The keys and the values."""
        return list(zip(self._tensors[::2], self._tensors[1::2], strict=True))

    def free(self) -> None:
        if self._tensors:
            self._tensors = []
            # Left to torch's allocator, its large blocks would each be pinned down by some small tensor.
            release_device_memory(self.addresses.device)


class PagedPlan:
    def __init__(self, cache: KVCache, table: Tensor, positions: Tensor, slots: Tensor, work: Sequence[Tiles]) -> None:
        self._addresses = iter(cache.addresses)
        self._slots = slots
        self._reading = (table, positions, work)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        addresses = next(self._addresses)
        paged_attention.write_cache(key, value, addresses, self._slots)
        return paged_attention.attend(
            query, value.shape[1:], addresses, *self._reading, layer.scale, layer.window, layer.softcap, layer.sinks
        )


def prefill_plan(cache: KVCache, branches: Sequence[Branch], positions: Tensor, slots: Tensor) -> PagedPlan:
    """Each branch has a row in a table of this pass's own, and its queries in as many tiles as they need."""
    table = np.zeros((len(branches), max(len(branch.path) for branch in branches)), np.int32)
    ranges, first, width = [], 0, cache.tile_queries
    for row, branch in enumerate(branches):
        table[row, : len(branch.path)] = branch.path
        for at in range(0, branch.length, width):
            count = min(width, branch.length - at)
            ranges.append((row, first + at, count, 0, len(branch.path) - branch.length + at + count))
        first += branch.length
    tiles = Tiles(upload(np.array(ranges).T.copy(), slots.device), width, splits=1)
    return PagedPlan(cache, upload(table, slots.device), positions, slots, [tiles])


def decode_ranges(
    rows: NDArray[np.int64],
    positions: NDArray[np.int64],
    keys: NDArray[np.int64],
    prefixes: NDArray[np.int64],
    width: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The `Tiles.ranges` of each sample's own keys, and of the prefixes that up to `width` samples read together.

    Samples with one prefix have the same key, and are next to each other. At most every second sample starts a tile.
    """
    places = np.arange(len(rows))
    starts_group = np.concatenate([[True], keys[1:] != keys[:-1]])
    firsts = np.flatnonzero((places - np.maximum.accumulate(places * starts_group)) % width == 0)
    counts = np.concatenate([firsts[1:], [len(rows)]]) - firsts
    shared = counts > 1
    own = np.array([rows, places, np.ones_like(rows), prefixes * shared.repeat(counts), positions + 1])
    return own, np.array([rows[firsts], firsts, counts, np.zeros_like(firsts), prefixes[firsts]])[:, shared]


def attention_trial(layers: Sequence[SeenAttention], like: Tensor) -> tuple[Results, Results]:
    """For each kind of layer, a prefill and then a step of three samples, from the kernels and from the reference."""
    kinds = {
        (it.heads, it.key, it.value, it.layer.window, it.layer.softcap, it.layer.sinks is None): it for it in layers
    }
    prompt, rows = 150 if like.is_cuda else 20, np.arange(3)  # On a GPU, enough for two splits of several steps.
    branches = [Branch(prompt, np.arange(prompt)), *(Branch(1, np.r_[:prompt, prompt + row]) for row in rows)]
    table = upload(np.array([branch.path for branch in branches[1:]], np.int32), like.device)
    slots = torch.arange(prompt + len(rows), device=like.device)
    prefixes = np.full(len(rows), prompt)
    positions = slots.clamp(max=prompt)
    ours, expected = [], []
    for seen in kinds.values():
        cache = KVCache([seen], len(slots), like)
        cache.allocate()
        shapes = (seen.heads, seen.key[1]), seen.key, seen.value
        query, key, value = (noise(len(slots) + n, *shape, like=like)[n:] for n, shape in enumerate(shapes))
        ranges = decode_ranges(rows, prefixes, rows * 0, prefixes, cache.tile_queries)
        work = [
            Tiles(upload(it.copy(), like.device), n, 2) for it, n in zip(ranges, (1, cache.tile_queries), strict=True)
        ]
        plans = (
            prefill_plan(cache, branches[:1], positions[:prompt], slots[:prompt]),
            PagedPlan(cache, table, positions[prompt:], slots[prompt:], work),
        )
        reference_output = TreePlan(branches, like.device).attend(query.float(), key.float(), value.float(), seen.layer)
        for plan, part in zip(plans, (slice(prompt), slice(prompt, None)), strict=True):
            ours.append(plan.attend(query[part], key[part], value[part], seen.layer))
            expected.append(reference_output[part])
    return ours, expected
