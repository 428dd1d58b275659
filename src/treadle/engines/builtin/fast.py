"""Decoding on the fast path: one pass serves every running sample and the prompts that have just joined.

A sample's prefix is all but the last of its tokens. That last one is its first decoding step, so a prompt found in the
cache and one computed just now start in the same way.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator import graphs
from treadle.devices import matmul
from treadle.devices.accelerator import CPU_WORKSPACE, upload
from treadle.engines.builtin.cache_plan import ROW_SAMPLES, CachePlan, Row, lay_out, lay_out_rounded
from treadle.engines.builtin.slots import Node, Slots
from treadle.engines.sample import Sample
from treadle.model.policy import Policy
from treadle.model.routing import Routing
from treadle.records import Branch, Ids

PREFILL_TOKENS = 4096  # For one pass, unless a single prompt is longer.
HEADROOM = 8  # Free slots for each running sample before another joins, so that it is not evicted at once.
GRAPH_KEYS = 1 << 16  # A pass with more keys than this is busy with them, and not with launching kernels.


@dataclass
class _Seat:
    node: Node
    prefix: NDArray[np.int64]  # Slots.
    own: NDArray[np.int64]  # Slots, of which the first `used` are real.
    used: int = 0


class FastDecoder:
    def __init__(self, policy: Policy, capacity: int, routing: Routing | None = None) -> None:
        self._policy = policy
        self._routing = routing
        self._capacity = capacity
        self._graphs = graphs.Graphs()
        # Hooks that watch the routing run in Python, and tensor parallelism waits for other ranks.
        self._graphs.working = graphs.available(policy.device) and not routing and not policy.split
        self.clear()

    def clear(self) -> None:
        self._graphs.forget()
        self._packed = matmul.Packed(CPU_WORKSPACE)
        self._slots = Slots(self._capacity)
        # By layer: the keys and values of `_size` slots and a spare.
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._size = 0
        self._experts: NDArray[np.int16] | None = None  # By slot.
        self._seats: dict[Sample, _Seat] = {}
        self._uncomputed: list[tuple[Ids, Branch]] = []

    def overfull(self) -> bool:
        return self._slots.available < len(self._seats)

    def admit(self, sample: Sample) -> bool:
        prefix = sample.tokens[:-1]
        node, stored = self._slots.hold(prefix)
        new, queued = prefix[stored:], sum(len(tokens) for tokens, _ in self._uncomputed)
        fits = len(new) + 1 + HEADROOM * len(self._seats) <= self._slots.available
        if not fits or (new and queued and queued + len(new) > PREFILL_TOKENS):
            self._slots.release(node)
            return False
        if new:
            node = self._slots.extend(node, new)
            self._uncomputed.append((new, Branch(len(new), node.path())))
        self._seats[sample] = _Seat(node, node.path(), np.empty(sample.request.max_tokens, np.int64))
        return True

    def release(self, sample: Sample) -> None:
        seat = self._seats.pop(sample)
        if sample.request.continues and seat.used:
            self._slots.keep(sample.tokens[: len(seat.prefix) + seat.used], seat.own[: seat.used])
        else:
            self._slots.give_back(seat.own[: seat.used])
        self._slots.release(seat.node)

    def logits(self, samples: Sequence[Sample]) -> Tensor:
        with self._packed.in_use():
            return self._policy.head.logits(self._pass(samples))

    def _pass(self, samples: Sequence[Sample]) -> Tensor:
        """Each sample's last hidden state."""
        seats, fresh = [self._seats[sample] for sample in samples], self._slots.take(len(samples))
        for seat, slot in zip(seats, fresh, strict=True):
            seat.own[seat.used] = slot
            seat.used += 1
        prefixes, self._uncomputed = self._uncomputed, []
        branches, rows = [branch for _, branch in prefixes], _rows(seats)
        new = [(ids, np.arange(len(it.path))[-it.length :], it.path[-it.length :]) for ids, it in prefixes]
        last = [sample.last_token for sample in samples], [len(seat.prefix) + seat.used - 1 for seat in seats], fresh
        pack = np.concatenate([*new, last], axis=1)  # [3, T] Each token's id, position and slot.
        self._grow(self._slots.extent)
        if self._graphs.working and not branches and (layout := lay_out_rounded(rows, GRAPH_KEYS)):
            padding = np.tile([[0], [0], [self._size]], len(layout[0]) - len(samples))  # It writes to the spare slot.
            inputs = upload([np.concatenate([pack, padding], axis=1), *layout], self._policy.device)
            return self._graphs.call(self._hidden, inputs)[: len(samples)]
        with self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
            hidden = self._hidden(*upload([pack, *lay_out(rows)], self._policy.device), prefixes=branches)
        if choices:
            self._note_experts(choices.array(), pack[2], samples)
        return hidden[-len(samples) :]

    def _hidden(self, pack: Tensor, *layout: Tensor, prefixes: Sequence[Branch] = ()) -> Tensor:
        tokens, positions, slots = pack
        return self._policy.packed(tokens, positions, CachePlan(self._cache.values(), slots, prefixes, layout))

    def _note_experts(self, chosen: NDArray[np.int16], slots: NDArray[np.int64], samples: Sequence[Sample]) -> None:
        if self._experts is None:
            self._experts = np.empty((self._capacity, *chosen.shape[1:]), np.int16)
        self._experts[slots] = chosen
        for sample, own in zip(samples, chosen[-len(samples) :], strict=True):
            if not sample.ids:
                sample.experts.append(self._experts[self._seats[sample].prefix])
            sample.experts.append(own[None].copy())

    def _grow(self, size: int) -> None:
        """The cache takes memory as slots come into use, doubling up to its capacity."""
        if size <= self._size:
            return
        self._size = min(2 * size, self._capacity)
        self._graphs.forget()
        empty = functools.partial(torch.empty, dtype=self._policy.dtype, device=self._policy.device)
        for layer, shapes in enumerate(self._policy.abilities.cache_shapes):
            key, value = (empty(self._size + 1, *shape) for shape in shapes)
            for new, old in zip((key, value), self._cache.get(layer, ()), strict=False):
                new[: len(old)] = old
            self._cache[layer] = (key, value)


def _rows(seats: Sequence[_Seat]) -> list[Row]:
    by_prefix = defaultdict(list)
    for place, seat in enumerate(seats):
        by_prefix[seat.node].append(place)
    chunks = [all[at : at + ROW_SAMPLES] for all in by_prefix.values() for at in range(0, len(all), ROW_SAMPLES)]
    return [Row(seats[chunk[0]].prefix, [seats[i].own[: seats[i].used] for i in chunk], chunk) for chunk in chunks]
