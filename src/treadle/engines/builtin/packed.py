"""The packed model runner, in plain torch: one pass decodes every running sample and prefills the new prompts.

It is what a CPU runs, and the reference implementation for `paged`.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator import matmul
from treadle.accelerator.device import CPU_WORKSPACE, release_device_memory
from treadle.accelerator.transfers import upload
from treadle.engines.builtin.kv_cache import BlockTable, Prefill
from treadle.engines.builtin.sampler import SampledTokens, draw_for
from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.images import ImageLayout
from treadle.model.attention import Layer, TreePlan, additive_mask, attend
from treadle.model.fusion import Fusion
from treadle.model.policy import Policy
from treadle.model.routing import Routing

ROW_SAMPLES = 8  # A wider row spends more on keys that its mask hides than it saves on the prompt.
SHORT_ROW = 256  # Padding up to this many keys costs less than another call.
ROOM = 24  # Up to this many tokens, a pass spends most of its time on reading the weights.
_SHARED, _PADDING = -1, -2


@dataclass(frozen=True)
class Row:
    prefix: NDArray[np.int64]  # The slots of the shared prefix.
    own: Sequence[NDArray[np.int64]]  # For each sample, the slots after the prefix. The last are its queries'.
    queries: Sequence[range]  # For each sample, the places of its last token and its draft among the decoding tokens.

    @property
    def keys(self) -> int:
        return len(self.prefix) + sum(map(len, self.own))


def lay_out(rows: Sequence[Row]) -> list[NDArray[np.int64]]:
    """The arrays of a `CachePlan`: where each query's result is among the tiles', and then two for each tile."""
    tiles: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: -row.keys):
        if not tiles or tiles[-1][0].keys > max(row.keys * 3 // 2, SHORT_ROW):
            tiles.append([])
        tiles[-1].append(row)
    return _with_order([_describe(tile) for tile in tiles]) if tiles else []


def _describe(rows: Sequence[Row]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """[3, R, K] Each key's slot, owner and position. [3, R, S] Each query's place, owner and position."""
    width, keys = max(sum(map(len, row.queries)) for row in rows), max(row.keys for row in rows)
    slots, owners, positions = by_key = np.zeros((3, len(rows), keys), np.int64)
    by_query = np.zeros((3, len(rows), width), np.int64)
    for at, row in enumerate(rows):
        lengths = np.array([len(own) for own in row.own])
        start = len(row.prefix)
        # Padding repeats a real slot: a masked key must still be finite, and an unused slot may hold anything.
        slots[at], owners[at] = row.own[0][0], _PADDING
        slots[at, : row.keys] = np.concatenate([row.prefix, *row.own])
        owners[at, : row.keys] = np.repeat([_SHARED, *range(len(lengths))], [start, *lengths])
        positions[at, : row.keys] = np.concatenate([np.arange(start), *(start + np.arange(n) for n in lengths)])
        queries = [
            (place, owner, start + lengths[owner] - (places.stop - place))
            for owner, places in enumerate(row.queries)
            for place in places
        ]
        by_query[:, at] = np.array(queries + queries[-1:] * (width - len(queries))).T  # Spare ones repeat the last.
    return by_key, by_query


def _with_order(tiles: Sequence[tuple[NDArray[np.int64], NDArray[np.int64]]]) -> list[NDArray[np.int64]]:
    _, first = np.unique(np.concatenate([by_query[0].ravel() for _, by_query in tiles]), return_index=True)
    return [first, *(array for tile in tiles for array in tile)]


class _Tile:
    def __init__(self, by_key: Tensor, by_query: Tensor) -> None:
        self._slots, self._queries = by_key[0].flatten(), by_query[0].flatten()
        self._arrays = (*by_key[1:], *by_query[1:])
        self._masks: dict[tuple[int | None, int], Tensor] = {}  # By window, and heads of queries for one of keys.

    def attend(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, layer: Layer) -> Tensor:
        owners, positions, members, query_positions = self._arrays
        kind = window, repeats = layer.window, query.shape[1] // key_cache.shape[1]
        if kind not in self._masks:
            distance = query_positions[:, :, None] - positions[:, None]
            visible = ((owners[:, None] == _SHARED) | (owners[:, None] == members[:, :, None])) & (distance >= 0)
            self._masks[kind] = additive_mask(visible, distance, window, query.dtype).tile(repeats, 1)[:, None]
        query = query.index_select(0, self._queries).view(*members.shape, *query.shape[1:])
        key, value = (
            it.index_select(0, self._slots).view(*owners.shape, *it.shape[1:]) for it in (key_cache, value_cache)
        )
        return attend(query, key, value, self._masks[kind], layer).flatten(0, 1)


class CachePlan:
    """For one pass over a packed batch: the new prefixes' tokens, then each sample's last token and its draft."""

    def __init__(
        self,
        cache: Iterable[tuple[Tensor, Tensor]],
        slots: Tensor,
        prefill: Prefill,
        layout: Sequence[Tensor] = (),
    ) -> None:
        self._layers = iter(cache)
        self._slots = slots
        self._prefixes = TreePlan(prefill.branches, slots.device, prefill.images) if prefill.branches else None
        self._prefix_tokens = prefill.pack.shape[1]
        self._order = layout[0] if layout else None
        self._tiles = [_Tile(*pair) for pair in zip(layout[1::2], layout[2::2], strict=True)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        key_cache, value_cache = next(self._layers)
        # Written before anything is read, so a sample can start in the pass that computes its prompt.
        key_cache.index_copy_(0, self._slots, key)
        value_cache.index_copy_(0, self._slots, value)
        outputs, decoding = [], query[self._prefix_tokens :]
        if self._prefixes is not None:
            outputs.append(self._prefixes.attend(query[: self._prefix_tokens], key_cache, value_cache, layer))
        if self._order is not None:
            by_tile = [tile.attend(decoding, key_cache, value_cache, layer) for tile in self._tiles]
            outputs.append((torch.cat(by_tile) if len(by_tile) > 1 else by_tile[0]).index_select(0, self._order))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class PackedRunner:
    def __init__(self, policy: Policy, limits: Limits, routing: Routing | None = None) -> None:
        self._policy = policy
        self._routing = routing
        self._limits = limits
        self._fusion = Fusion(policy)
        self.clear()

    def clear(self) -> None:
        self._packed = matmul.Packed(CPU_WORKSPACE)
        self._blocks = BlockTable(self._limits)
        # By layer: the keys and values of `_size` slots.
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._size = 0
        release_device_memory(self._policy.device)

    def overfull(self) -> bool:
        return self._blocks.overfull()

    def admit(self, sample: Sample) -> bool:
        return self._blocks.admit(sample)

    def room(self) -> int:
        return self._blocks.room(ROOM) if self._limits.speculates else 0

    def release(self, sample: Sample) -> None:
        self._blocks.release(sample)

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        with self._packed.in_use(), self._fusion.in_use():
            hidden = self._pass(samples)
            drawn = draw_for(samples, self._policy.head.logits(hidden)) if samples else SampledTokens((), (), ())
        self._blocks.drop_rejected(drawn.samples)
        if self._routing:
            self._blocks.give_experts(drawn.samples)
        return drawn

    def _pass(self, samples: Sequence[Sample]) -> Tensor:
        """The hidden states of each sample's last token and its draft."""
        blocks, device = self._blocks, self._policy.device
        prefill = blocks.take_prefill()
        ids, rows, places, new_slots = blocks.extend_by_drafts(samples)
        last = np.array([ids, places + blocks.shifts[rows], new_slots])
        pack = np.concatenate([prefill.pack, last], axis=1)
        images = prefill.images and ImageLayout.joined([prefill.images, ImageLayout.text(last[1])])
        self._grow(blocks.slots.extent)
        tokens, positions, slots = upload(pack, device)
        layout = [upload(array, device) for array in lay_out(self._rows(samples))]
        with self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
            plan = CachePlan(self._cache.values(), slots, prefill, layout)
            hidden = self._policy.packed(tokens, positions, plan, images)
        if choices:
            blocks.store_experts(pack[2], choices.array())
        return hidden[len(hidden) - len(rows) :]

    def _grow(self, size: int) -> None:
        """The cache takes memory as slots come into use, doubling up to its capacity."""
        if size <= self._size:
            return
        self._size = min(2 * size, self._limits.cache_tokens)
        empty = functools.partial(torch.empty, dtype=self._policy.dtype, device=self._policy.device)
        for layer, seen in enumerate(self._policy.capabilities.attention):
            key, value = empty(self._size, *seen.key), empty(self._size, *seen.value)
            for new, old in zip((key, value), self._cache.get(layer, ()), strict=False):
                new[: len(old)] = old
            self._cache[layer] = (key, value)

    def _rows(self, samples: Sequence[Sample]) -> list[Row]:
        blocks, by_prefix, place = self._blocks, defaultdict(list), 0
        for sample in samples:
            row, queries = blocks.rows[sample], range(place, place + 1 + len(sample.draft))
            by_prefix[blocks.prefix_keys[row]].append((row, queries))
            place = queries.stop
        rows = []
        for members in by_prefix.values():
            first = members[0][0]
            start = blocks.prefix_lengths[first]
            for at in range(0, len(members), ROW_SAMPLES):
                chunk = members[at : at + ROW_SAMPLES]
                own = [blocks.table[row, start : blocks.lengths[row]] for row, _ in chunk]
                rows.append(Row(blocks.table[first, :start], own, [queries for _, queries in chunk]))
        return rows
