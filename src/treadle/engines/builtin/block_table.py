"""The block table: a row for each running sample, with the cache's slot for each of its positions. It is only updated.

A sample's prefix is all but the last of its tokens. That last one is its first decoding step, so a prompt found in the
cache and one computed just now start in the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.engines.builtin.radix_cache import Node, RadixCache
from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.records import Branch, Ids

PREFILL_TOKENS = 4096  # Between two tokens of the running samples.
HEADROOM = 8  # Free slots for each running sample before another joins, so that it is not evicted at once.


class Prefill(NamedTuple):
    """Tokens that have slots, and whose keys and values must be computed before the next decoding step."""

    pack: NDArray[np.int64]  # [3, T] Each token's id, position and slot.
    branches: list[Branch]  # Their paths are slots.


class BlockTable:
    def __init__(self, limits: Limits) -> None:
        self.slots = RadixCache(limits.cache_tokens)
        rows = limits.running
        self.table = np.empty((rows, limits.longest), np.int64)
        self.lengths = np.zeros(rows, np.int64)
        self.prefix_lengths = np.zeros(rows, np.int64)
        self.prefix_keys = np.zeros(rows, np.int64)  # The last slot of each prefix, which is equal for equal ones.
        self.rows: dict[Sample, int] = {}
        self._nodes: dict[Sample, Node] = {}
        self._free = list(range(rows))[::-1]
        self.queued: list[tuple[Ids, Branch]] = []
        self._experts: NDArray[np.int16] | None = None  # By slot.

    def overfull(self) -> bool:
        return self.slots.available < len(self.rows)

    def admit(self, sample: Sample) -> bool:
        """Whether the sample can start now. A long prefix is queued a chunk at a time (chunked prefill)."""
        prefix = sample.tokens[:-1]
        node, stored = self.slots.hold(prefix)
        fits = len(prefix) - stored + 1 + HEADROOM * len(self.rows) <= self.slots.available
        chunk = prefix[stored : stored + PREFILL_TOKENS - sum(len(ids) for ids, _ in self.queued)]
        if fits and chunk:
            node = self.slots.extend(node, chunk)
            self.queued.append((chunk, Branch(len(chunk), node.path())))
        if not fits or stored + len(chunk) < len(prefix):
            self.slots.release(node)
            return False
        row = self._free.pop()
        self._nodes[sample], self.rows[sample] = node, row
        self.table[row, : len(prefix)] = node.path()
        self.lengths[row] = self.prefix_lengths[row] = len(prefix)
        self.prefix_keys[row] = node.slots[-1] if prefix else -1
        return True

    def release(self, sample: Sample) -> None:
        row = self.rows.pop(sample)
        self._free.append(row)
        start, end = self.prefix_lengths[row], self.lengths[row]
        if sample.request.continues and end > start:
            self.slots.keep(sample.tokens[:end], self.table[row, start:end])
        else:
            self.slots.give_back(self.table[row, start:end])
        self.slots.release(self._nodes.pop(sample))

    def take_prefill(self) -> Prefill:
        queued, self.queued = self.queued, []
        packs = [(ids, np.arange(len(it.path))[-it.length :], it.path[-it.length :]) for ids, it in queued]
        return Prefill(np.concatenate([np.zeros((3, 0), np.int64), *packs], axis=1), [it for _, it in queued])

    def extend(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """One more position in each row. Returns those positions, and their slots."""
        positions, slots = self.lengths[rows], self.slots.take(len(rows))
        self.table[rows, positions] = slots
        self.lengths[rows] += 1
        return positions, slots

    def store_experts(self, slots: NDArray[np.int64], chosen: NDArray[np.int16]) -> None:
        if self._experts is None:
            self._experts = np.empty((self.slots.capacity, *chosen.shape[1:]), np.int16)
        self._experts[slots] = chosen

    def give_experts(self, samples: Sequence[Sample]) -> None:
        """Give samples that are about to get a token the routed experts of all the tokens that they read for it."""
        assert self._experts is not None
        for sample in samples:
            end = len(sample.request.context) + len(sample.ids)
            sample.experts.append(self._experts[self.table[self.rows[sample], end - 1 if sample.ids else 0 : end]])
