"""The model runner for a GPU: paged attention, sampling on the device, and a CUDA graph for every decoding pass.

A pass leaves its tokens on the device for the next, so the host launches that one before it reads them. It therefore
learns one pass late that a sample has ended, and throws the extra token away. New prefixes have a pass of their own.
A grammar's mask needs the token before, so it is made while the pass runs, and that sample is then drawn again.
Drafts need it too, so while it speculates the host waits for each pass.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator import graphs
from treadle.accelerator.choice import Results, noise, trusted
from treadle.accelerator.kernels import sampling
from treadle.accelerator.kernels.paged_attention import Tiles, splits_for
from treadle.accelerator.transfers import Download, local, upload
from treadle.engines.builtin import sampler
from treadle.engines.builtin.drafter import has_room
from treadle.engines.builtin.kv_cache import BlockTable, Prefill
from treadle.engines.builtin.packed import CachePlan
from treadle.engines.builtin.paged_plan import KVCache, PagedPlan, attention_trial, decode_ranges, prefill_plan
from treadle.engines.builtin.sampler import SampledTokens
from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.images import ImageLayout
from treadle.model.attention import Plan
from treadle.model.fusion import Fusion
from treadle.model.policy import Policy
from treadle.model.routing import Routing
from treadle.records import Request

# The rows of a decoding pass's one input, which has a column for each sample, and for each token of a draft.
ROW, POSITION, SLOT, COUNTER, ROPE, TOKEN = range(6)
SETTINGS, OWN_TILES, SHARED_TILES, FIELDS = slice(6, 11), slice(11, 16), slice(16, 21), 21
GROWING = [COUNTER, ROPE, OWN_TILES.stop - 1]  # With the position.
ON_DEVICE = -1  # As a token: the one that the pass before drew.
ROOM = 64  # Tokens. A GPU's pass for so few is bound by reading the weights.


@dataclass
class _InFlight:
    """What one `advance` has launched."""

    samples: list[Sample] = field(default_factory=list)
    drawn: Download | None = None
    top_logprobs: list[tuple[Sample, Download]] = field(default_factory=list)
    experts: list[tuple[NDArray[np.int64], Download]] = field(default_factory=list)  # By slot.
    released: set[Sample] = field(default_factory=set)


@torch.no_grad()
def kernels_work(policy: Policy) -> bool:
    like = policy.model.get_input_embeddings().weight
    attention = partial(attention_trial, policy.capabilities.attention, like)
    return trusted("paged attention", policy.dtype, attention) and trusted(
        "paged attention and its sampling kernel", torch.float32, partial(_sampling_trial, policy)
    )


class PagedRunner:
    def __init__(self, policy: Policy, limits: Limits, routing: Routing | None = None) -> None:
        self._policy, self._device, self._limits, self._routing = policy, policy.device, limits, routing
        self._fusion = Fusion(policy, triton=True)
        self._cache = KVCache(
            policy.capabilities.attention, limits.cache_tokens, policy.model.get_input_embeddings().weight
        )
        self.graphs = graphs.Graphs(working=graphs.available(self._device))
        rows = limits.running + 1  # The last is for padding.
        self._table = torch.empty(rows, limits.longest, dtype=torch.int32, device=self._device)
        # A pass reads its position's token in one column and writes the next in the other, so it can be run twice.
        self._tokens = torch.zeros(rows, 2, dtype=torch.int64, device=self._device)
        self._settings = np.zeros((5, rows), np.int64)
        self._context_ends = np.zeros(rows, np.int64)
        self._samples = np.empty(rows, object)
        self.clear()

    def clear(self) -> None:
        self._blocks = BlockTable(self._limits)
        self._in_flight = _InFlight()
        self._batch: tuple[list[Sample], NDArray[np.int64]] | None = None  # Until a sample joins or leaves.
        self._joined: list[Sample] = []
        self._special: set[Sample] = set()  # Those that have a grammar, or want top log-probabilities.
        self._samples[:] = None
        self._awake = False
        if not self._limits.keeps_memory:
            self._cache.free()

    def overfull(self) -> bool:
        return self._blocks.overfull()

    def admit(self, sample: Sample) -> bool:
        if not self._blocks.admit(sample):
            return False
        row, request = self._blocks.rows[sample], sample.request
        self._samples[row], self._settings[:, row] = sample, _settings(request)
        self._context_ends[row] = len(request.context) - 1
        self._joined.append(sample)
        self._batch = None
        if request.alternatives or request.grammar:
            self._special.add(sample)
        return True

    def room(self) -> int:
        return self._blocks.room(ROOM) if self._limits.speculates and not self._special else 0

    def release(self, sample: Sample) -> None:
        self._samples[self._blocks.rows[sample]] = None
        self._special.discard(sample)
        self._in_flight.released.add(sample)
        self._blocks.release(sample)
        self._batch = None

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        if not self._awake:
            self._cache.allocate()
            self.graphs.keep_if_unmoved(map(local, [*self._policy.parameters(), *self._policy.buffers()]))
            self._awake = True
        last, self._in_flight = self._in_flight, _InFlight()
        speculating = has_room(samples, self.room())
        if self._blocks.queued:
            self._prefill(self._blocks.take_prefill())
        if self._joined:
            self._seat(self._joined)
            self._joined = []
        if not samples or (speculating and last.samples):  # Those drafts were made without that pass's tokens.
            return self._collect(last)
        if speculating:
            self._collect(last)
            return self._speculate(samples)
        hidden, drawn, fields = self._decode()
        if any(sample.constraint for sample in self._special):
            before = self._collect(last)
            self._finish(hidden, drawn, fields, dict(zip(before.samples, before.tokens, strict=True)))
            return before
        self._finish(hidden, drawn, fields, {})
        return self._collect(last)

    def _prefill(self, prefill: Prefill) -> None:
        tokens, positions, slots = upload(prefill.pack, self._device)
        plan: Plan
        if prefill.images and prefill.images.blocks():  # The kernel is causal.
            plan = CachePlan(self._cache.by_layer(), slots, prefill)
        else:
            plan = prefill_plan(self._cache, prefill.branches, positions, slots)
        _, *experts = self._forward(tokens, positions, plan, prefill.images)
        self._in_flight.experts += [(prefill.pack[2], Download(chosen)) for chosen in experts]

    def _seat(self, samples: Sequence[Sample]) -> None:
        """Upload the block tables and last tokens of samples that have just joined."""
        blocks, rows = self._blocks, np.array([self._blocks.rows[sample] for sample in samples])
        lengths = blocks.lengths[rows]
        spans = list(zip(rows.tolist(), lengths.tolist(), strict=True))
        places = np.concatenate([row * self._limits.longest + np.arange(length) for row, length in spans])
        slots = np.concatenate([blocks.table[row, :length] for row, length in spans], dtype=np.int32)
        self._table.view(-1).index_copy_(0, upload(places, self._device), upload(slots, self._device))
        self._set_last({sample: sample.last_token for sample in samples})

    def _set_last(self, tokens: dict[Sample, int]) -> None:
        rows = np.array([self._blocks.rows[sample] for sample in tokens])
        last = np.array([2 * rows + self._blocks.lengths[rows] % 2, list(tokens.values())])
        self._tokens.view(-1).index_copy_(0, *upload(last, self._device))

    def _decode(self) -> tuple[Tensor, Tensor, NDArray[np.int64]]:
        """Launch a pass. Returns its hidden states, what it draws, and its fields."""
        self._batch = self._batch or self._lay_out()
        samples, fields = self._batch
        fields = fields.copy()
        self._in_flight.samples = samples
        return *self._launch(fields, *self._blocks.extend(fields[ROW, : len(samples)])), fields

    def _launch(
        self, fields: NDArray[np.int64], positions: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> tuple[Tensor, Tensor]:
        count = len(positions)
        fields[POSITION, :count], fields[SLOT, :count] = positions, slots
        fields[GROWING, :count] += positions
        hidden, drawn, *experts = self.graphs.call(self._pass, [upload(fields, self._device)])
        self._in_flight.experts += [(slots, Download(chosen[:count])) for chosen in experts]
        return hidden, drawn

    def _speculate(self, samples: Sequence[Sample]) -> SampledTokens:
        """A whole pass, drafts included. The columns of one sample read its earlier keys together, as a group would."""
        blocks = self._blocks
        lengths = blocks.lengths.copy()
        tokens, rows, positions, slots = blocks.extend_by_drafts(samples)
        fields = self._fields(rows, rows, lengths[rows])
        fields[TOKEN, : len(rows)] = tokens
        _, drawn = self._launch(fields, positions, slots)
        result = sampler.accepted(samples, *sampler.checked(Download(drawn).arrays()[0][:, : len(rows)]))
        launched, self._in_flight = self._in_flight, _InFlight()
        self._collect(launched)
        blocks.drop_rejected(result.samples)
        if self._routing:
            blocks.give_experts(result.samples)
        self._set_last(dict(zip(result.samples, result.tokens, strict=True)))
        return result

    def _finish(self, hidden: Tensor, drawn: Tensor, fields: NDArray[np.int64], unread: dict[Sample, int]) -> None:
        """What the graph leaves to do. `unread` are the tokens of the pass before, which their samples still lack."""
        launched = self._in_flight
        if self._special:
            samples = {at: sample for at, sample in enumerate(launched.samples) if sample in self._special}
            columns = upload(np.array(list(samples)), self._device)
            masks = [it.allowed(unread[it]) if it in unread else it.allowed() for it in samples.values()]
            logits = sampler.restricted(self._policy.head.logits(hidden.index_select(0, columns)), masks)
            for sample, own in zip(samples.values(), logits, strict=True):
                if sample.request.alternatives:
                    launched.top_logprobs.append((sample, Download(*sampler.top_logprobs(own, sample.request))))
            if any(masks):
                theirs = upload(fields[:, list(samples)].copy(), self._device)
                again = sampling.sample(logits, theirs[SETTINGS], theirs[COUNTER], sampler.BLOCK)
                drawn = drawn.index_copy(1, columns, again)
                self._tokens.view(-1).scatter_(0, (2 * theirs[ROW] + theirs[POSITION] % 2) ^ 1, again[0].long())
        launched.drawn = Download(drawn)

    def _lay_out(self) -> tuple[list[Sample], NDArray[np.int64]]:
        """The samples, with each group's together, and their fields."""
        blocks = self._blocks
        rows = np.fromiter(blocks.rows.values(), np.int64)
        rows = rows[blocks.prefix_keys[rows].argsort(kind="stable")]
        return self._samples[rows].tolist(), self._fields(rows, blocks.prefix_keys[rows], blocks.prefix_lengths[rows])

    def _fields(
        self, rows: NDArray[np.int64], keys: NDArray[np.int64], prefixes: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """At a position of 0. Neighbours with one key share a prefix.

        They are padded to one of a few sizes, each with its graph. Padding is in no tile, and writes only to spares.
        """
        blocks, count = self._blocks, len(rows)
        fields = np.zeros((FIELDS, _padded(count)), np.int64)
        fields[ROW], fields[SLOT], fields[TOKEN] = self._limits.running, self._cache.spare, ON_DEVICE
        fields[ROW, :count], fields[COUNTER, :count] = rows, -self._context_ends[rows]
        fields[ROPE, :count], fields[SETTINGS, :count] = blocks.shifts[rows], self._settings[:, rows]
        own, shared = decode_ranges(rows, np.zeros_like(rows), keys, prefixes, self._cache.tile_queries)
        fields[OWN_TILES, :count], fields[SHARED_TILES, : shared.shape[1]] = own, shared
        return fields

    def _pass(self, fields: Tensor) -> Sequence[Tensor]:
        """The decoding pass that a graph captures. Returns the hidden states, what was drawn and any experts."""
        rows, positions, slots = fields[ROW], fields[POSITION], fields[SLOT]
        self._table.view(-1).scatter_(0, rows * self._limits.longest + positions, slots.int())
        work = [self._tiles(fields[OWN_TILES], 1)]
        if len(rows) > 1:
            work.append(self._tiles(fields[SHARED_TILES, : len(rows) // 2], self._cache.tile_queries))
        place = 2 * rows + positions % 2
        plan = PagedPlan(self._cache, self._table, positions, slots, work)
        tokens = self._tokens.view(-1).gather(0, place).where(fields[TOKEN] == ON_DEVICE, fields[TOKEN])
        hidden, *experts = self._forward(tokens, fields[ROPE], plan)
        drawn = sampling.sample(self._policy.head.logits(hidden), fields[SETTINGS], fields[COUNTER], sampler.BLOCK)
        self._tokens.view(-1).scatter_(0, place ^ 1, drawn[0].long())
        return hidden, drawn, *experts

    def _tiles(self, ranges: Tensor, most_queries: int) -> Tiles:
        kv_heads = self._cache.layers[0].key[0]
        return Tiles(ranges, most_queries, splits_for(ranges.shape[1], kv_heads, self._limits.longest, self._device))

    def _forward(
        self, tokens: Tensor, positions: Tensor, plan: Plan, images: ImageLayout | None = None
    ) -> list[Tensor]:
        with self._fusion.in_use(), self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
            hidden = self._policy.packed(tokens, positions, plan, images)
        return [hidden, choices.own.to(torch.int16)] if choices else [hidden]

    def _collect(self, last: _InFlight) -> SampledTokens:
        for slots, chosen in last.experts:
            self._blocks.store_experts(slots, *chosen.arrays())
        if last.drawn is None:
            return SampledTokens((), (), ())
        for sample, listed in last.top_logprobs:
            if sample not in last.released:
                sample.alternatives.append(sampler.as_pairs(*listed.arrays()))
        samples = last.samples
        drawn = last.drawn.arrays()[0][:, : len(last.samples)]
        if last.released:
            kept = [at for at, sample in enumerate(samples) if sample not in last.released]
            samples, drawn = [samples[at] for at in kept], drawn[:, kept]
        if last.experts:
            self._blocks.give_experts(samples)
        return SampledTokens(samples, *sampler.checked(drawn))


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length() if count <= 32 else -(-count // 32) * 32


def _settings(request: Request) -> NDArray[np.int64]:
    """A request's sampling parameters, as the sampling kernel reads them."""
    words = [request.seed % 2**64, (request.seed >> 64) % 2**64, min(request.top_k or 2**31, 2**31)]
    numbers = np.array([request.temperature, request.top_p], np.float64)
    return np.concatenate([np.array(words, np.uint64).view(np.int64), numbers.view(np.int64)])


def draw_on_device(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
    """`sampler.draw`, by the kernel."""
    settings = upload(np.stack([_settings(request) for request in requests], axis=1), logits.device)
    return sampling.sample(logits, settings, upload(np.array(positions), logits.device), sampler.BLOCK)


def _sampling_trial(policy: Policy) -> tuple[Results, Results]:
    """The kernel's log-probabilities and the reference sampler's, which differ wherever their tokens do."""
    ways = [(1.0, 1.0, None), (0.0, 1.0, None), (0.7, 0.9, 40)]
    requests = [Request("", (), 2**63 + seed, 1, *way) for seed, way in enumerate(ways)]
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    logits = 3 * noise(len(requests), vocabulary, like=torch.empty(0, device=policy.device))
    positions = [0, 1, 999]
    _, expected = sampler.draw(logits, requests, positions)
    return [draw_on_device(logits, requests, positions)[1].cpu()], [torch.tensor(expected)]
