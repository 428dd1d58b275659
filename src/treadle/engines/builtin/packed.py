"""The packed model runner, in plain torch: one pass decodes every running sample and prefills the new prompts.

It is what a CPU runs, and the reference implementation for `paged`.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.accelerator import matmul
from treadle.accelerator.device import CPU_WORKSPACE, release_device_memory
from treadle.accelerator.transfers import upload
from treadle.engines.builtin.block_table import BlockTable
from treadle.engines.builtin.cache_plan import ROW_SAMPLES, CachePlan, Row, lay_out
from treadle.engines.builtin.sampler import SampledTokens, draw_for
from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.model.policy import Policy
from treadle.model.routing import Routing


class PackedRunner:
    def __init__(self, policy: Policy, limits: Limits, routing: Routing | None = None) -> None:
        self._policy = policy
        self._routing = routing
        self._limits = limits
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

    def release(self, sample: Sample) -> None:
        self._blocks.release(sample)

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        with self._packed.in_use():
            hidden = self._pass(samples)
            return draw_for(samples, self._policy.head.logits(hidden)) if samples else SampledTokens((), (), ())

    def _pass(self, samples: Sequence[Sample]) -> Tensor:
        """Each sample's last hidden state."""
        blocks, device = self._blocks, self._policy.device
        rows = np.array([blocks.rows[sample] for sample in samples], np.int64)
        prefill = blocks.take_prefill()
        last = np.array([[sample.last_token for sample in samples], *blocks.extend(rows)], np.int64)
        pack = np.concatenate([prefill.pack, last], axis=1)
        self._grow(blocks.slots.extent)
        tokens, positions, slots = upload(pack, device)
        layout = [upload(array, device) for array in lay_out(self._rows(rows.tolist()))]
        with self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
            plan = CachePlan(self._cache.values(), slots, prefill.branches, layout)
            hidden = self._policy.packed(tokens, positions, plan)
        if choices:
            blocks.store_experts(pack[2], choices.array())
            blocks.give_experts(samples)
        return hidden[len(hidden) - len(samples) :]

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

    def _rows(self, running: Sequence[int]) -> list[Row]:
        blocks, by_prefix = self._blocks, defaultdict(list)
        for place, key in enumerate(blocks.prefix_keys[running].tolist()):
            by_prefix[key].append(place)
        rows = []
        for places in by_prefix.values():
            first = running[places[0]]
            start = blocks.prefix_lengths[first]
            for at in range(0, len(places), ROW_SAMPLES):
                chunk = places[at : at + ROW_SAMPLES]
                own = [blocks.table[running[place], start : blocks.lengths[running[place]]] for place in chunk]
                rows.append(Row(blocks.table[first, :start], own, chunk))
        return rows
