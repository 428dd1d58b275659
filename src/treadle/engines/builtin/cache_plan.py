"""Attention for one pass of the engine: new prefixes fill the cache, and each running sample reads it for one token.

Samples of one prompt share a row. Its keys are the prompt's, once, and then each sample's own, and a mask keeps the
samples apart. Rows of like length share a tile, which is one call. Shapes: R rows, S samples a row, K keys a row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.model.attention import Layer, TreePlan, additive_mask, attend
from treadle.records import Branch

ROW_SAMPLES = 8  # A wider row spends more on keys that its mask hides than it saves on the prompt.
SHORT_ROW = 256  # Padding up to this many keys costs less than another call.
_SHARED, _PADDING = -1, -2


@dataclass(frozen=True)
class Row:
    prefix: NDArray[np.int64]  # Slots.
    own: Sequence[NDArray[np.int64]]  # For each sample, the slots after the prefix. The last is the query's.
    queries: Sequence[int]  # For each sample, its place among the pass's decoding tokens.

    @property
    def keys(self) -> int:
        return len(self.prefix) + sum(map(len, self.own))


class _Tile:
    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        samples, keys = max(len(row.own) for row in rows), max(row.keys for row in rows)
        slots, owners, positions = np.zeros((3, len(rows), keys), np.int64)
        members, queries, query_positions = np.zeros((3, len(rows), samples), np.int64)
        for at, row in enumerate(rows):
            lengths, start = np.array([len(own) for own in row.own]), len(row.prefix)
            # Padding repeats a real slot: a masked key must still be finite, and an unused slot may hold anything.
            slots[at], owners[at] = row.own[0][0], _PADDING
            slots[at, : row.keys] = np.concatenate([row.prefix, *row.own])
            owners[at, : row.keys] = np.repeat([_SHARED, *range(len(lengths))], [start, *lengths])
            positions[at, : row.keys] = np.concatenate([np.arange(start), *(start + np.arange(n) for n in lengths)])
            members[at] = np.minimum(np.arange(samples), len(lengths) - 1)  # Spare queries repeat the last sample.
            queries[at] = np.array(row.queries)[members[at]]
            query_positions[at] = start + lengths[members[at]] - 1
        self.queries = queries.ravel()
        self._arrays = [torch.from_numpy(a).to(device) for a in (owners, positions, members, query_positions)]
        self._slots, self._queries = (torch.from_numpy(array.ravel()).to(device) for array in (slots, queries))
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, layer: Layer) -> Tensor:
        owners, positions, members, query_positions = self._arrays
        if layer.window not in self._masks:
            visible = (owners[:, None] == _SHARED) | (owners[:, None] == members[:, :, None])
            distance = query_positions[:, :, None] - positions[:, None]
            self._masks[layer.window] = additive_mask(visible, distance, layer.window, query.dtype)[:, None]
        query = query.index_select(0, self._queries).unflatten(0, members.shape)
        key, value = (
            cache.index_select(0, self._slots).unflatten(0, owners.shape) for cache in (key_cache, value_cache)
        )
        return attend(query, key, value, self._masks[layer.window], layer).flatten(0, 1)


class CachePlan:
    """For one pass over a pack that holds the new prefixes' tokens, then one token for each sample."""

    def __init__(
        self,
        cache: Iterable[tuple[Tensor, Tensor]],
        slots: Tensor,
        prefixes: Sequence[Branch],
        rows: Sequence[Row],
    ) -> None:
        self._layers = iter(cache)
        self._slots = slots
        self._prefixes = TreePlan(prefixes, slots.device) if prefixes else None
        self._prefix_tokens = sum(branch.length for branch in prefixes)
        tiles: list[list[Row]] = []
        for row in sorted(rows, key=lambda row: -row.keys):
            if not tiles or tiles[-1][0].keys > max(row.keys * 3 // 2, SHORT_ROW):
                tiles.append([])
            tiles[-1].append(row)
        self._tiles = [_Tile(tile, slots.device) for tile in tiles]
        _, first = np.unique(np.concatenate([tile.queries for tile in self._tiles]), return_index=True)
        self._order = torch.from_numpy(first).to(slots.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        key_cache, value_cache = next(self._layers)
        # Written before anything is read, so a sample can start in the pass that computes its prompt.
        key_cache.index_copy_(0, self._slots, key)
        value_cache.index_copy_(0, self._slots, value)
        decoding = query[self._prefix_tokens :]
        output = torch.cat([tile.attend(decoding, key_cache, value_cache, layer) for tile in self._tiles])
        output = output.index_select(0, self._order)
        if self._prefixes is None:
            return output
        return torch.cat([self._prefixes.attend(query[: self._prefix_tokens], key_cache, value_cache, layer), output])
