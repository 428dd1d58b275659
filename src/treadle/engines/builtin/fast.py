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
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from treadle.engines.builtin.cache_plan import ROW_SAMPLES, CachePlan, Row
from treadle.engines.builtin.slots import Node, Slots
from treadle.engines.sample import Sample
from treadle.model.policy import Policy
from treadle.model.routing import Routing
from treadle.records import Branch, Ids

PREFILL_TOKENS = 4096  # For one pass, unless a single prompt is longer.
HEADROOM = 8  # Free slots for each running sample before another joins, so that it is not evicted at once.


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
        self.clear()

    def clear(self) -> None:
        self._slots = Slots(self._capacity)
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}  # By layer: the keys and values of `_size` slots.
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
        seats, fresh = [self._seats[sample] for sample in samples], self._slots.take(len(samples))
        for seat, slot in zip(seats, fresh, strict=True):
            seat.own[seat.used] = slot
            seat.used += 1
        prefixes, self._uncomputed = self._uncomputed, []
        branches = [branch for _, branch in prefixes]
        tokens = self._pack([ids for ids, _ in prefixes], [sample.last_token for sample in samples])
        positions = self._pack(
            [np.arange(len(branch.path))[-branch.length :] for branch in branches],
            [len(seat.prefix) + seat.used - 1 for seat in seats],
        )
        slots = self._pack([branch.path[-branch.length :] for branch in branches], fresh)
        self._grow(self._slots.extent)
        plan = CachePlan(self._cache.values(), slots, branches, _rows(seats))
        with self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
            hidden = self._policy.packed(tokens, positions, plan)
        if choices:
            self._note_experts(choices.array(), slots.numpy(force=True), samples)
        return self._policy.head.logits(hidden[-len(samples) :])

    def _note_experts(self, chosen: NDArray[np.int16], slots: NDArray[np.int64], samples: Sequence[Sample]) -> None:
        if self._experts is None:
            self._experts = np.empty((self._capacity, *chosen.shape[1:]), np.int16)
        self._experts[slots] = chosen
        for sample, own in zip(samples, chosen[-len(samples) :], strict=True):
            if not sample.ids:
                sample.experts.append(self._experts[self._seats[sample].prefix])
            sample.experts.append(own[None].copy())

    def _pack(self, for_prefixes: Sequence[ArrayLike], for_samples: ArrayLike) -> Tensor:
        return torch.from_numpy(np.concatenate([*for_prefixes, for_samples])).to(self._policy.device)

    def _grow(self, size: int) -> None:
        """The cache takes memory as slots come into use, doubling up to its capacity."""
        if size <= self._size:
            return
        self._size = min(2 * size, self._capacity)
        empty = functools.partial(torch.empty, dtype=self._policy.dtype, device=self._policy.device)
        for layer, shapes in enumerate(self._policy.abilities.cache_shapes):
            key, value = (empty(self._size, *shape) for shape in shapes)
            for new, old in zip((key, value), self._cache.get(layer, ()), strict=False):
                new[: len(old)] = old
            self._cache[layer] = (key, value)


def _rows(seats: Sequence[_Seat]) -> list[Row]:
    by_prefix = defaultdict(list)
    for place, seat in enumerate(seats):
        by_prefix[seat.node].append(place)
    chunks = [all[at : at + ROW_SAMPLES] for all in by_prefix.values() for at in range(0, len(all), ROW_SAMPLES)]
    return [Row(seats[chunk[0]].prefix, [seats[i].own[: seats[i].used] for i in chunk], chunk) for chunk in chunks]
