"""Who has which slots of the KV cache: a radix tree of prefixes, and a block table of the running samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.images import ImageLayout, ImageToken, has_images, with_placeholders
from treadle.records import Branch, Ids


@dataclass(eq=False)
class Node:
    """A run of tokens that follows its parent's."""

    parent: Node | None
    tokens: Ids
    slots: NDArray[np.int64]
    users: int = 0  # A reference count: the samples whose prefix includes it.
    children: dict[int, Node] = field(default_factory=dict)  # By their first token.

    def upward(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def path(self) -> NDArray[np.int64]:
        """The slots of the whole prefix that ends here."""
        return np.concatenate([node.slots for node in self.upward()][::-1])


class RadixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.available = capacity  # Free, or held only by idle nodes.
        self.extent = 0  # No slot from here on has been used yet.
        self._free = np.arange(capacity)[::-1].copy()  # A stack, which keeps the extent low.
        self._free_count = capacity
        self._root = Node(None, (), np.zeros(0, np.int64))
        self._idle: dict[Node, None] = {}  # Least recently used first, which puts children before their parents.

    def hold(self, tokens: Ids) -> tuple[Node, int]:
        """The node of the longest prefix that is stored, and its length. It stays until `release`."""
        node, matched = self._root, 0
        while matched < len(tokens) and (child := node.children.get(tokens[matched])):
            ahead = tokens[matched : matched + len(child.tokens)]
            if ahead != child.tokens:
                pairs = enumerate(zip(ahead, child.tokens, strict=False))
                child = self._split(child, next((at for at, (a, b) in pairs if a != b), len(ahead)))
            node, matched = child, matched + len(child.tokens)
        for held in node.upward():
            if not held.users:
                self._idle.pop(held, None)
                self.available -= len(held.slots)
            held.users += 1
        return node, matched

    def extend(self, node: Node, tokens: Ids) -> Node:
        """Give slots to new tokens below a held node. The hold passes to the result."""
        child = node.children[tokens[0]] = Node(node, tokens, self.take(len(tokens)), users=1)
        return child

    def keep(self, tokens: Ids, last: NDArray[np.int64]) -> None:
        """Store the slots of the last of these tokens. The others' are held already."""
        node, stored = self.hold(tokens)
        known = len(last) - (len(tokens) - stored)
        self.give_back(last[:known])
        if stored < len(tokens):
            node.children[tokens[stored]] = node = Node(node, tokens[stored:], last[known:].copy(), users=1)
        self.release(node)

    def release(self, node: Node) -> None:
        for held in node.upward():
            held.users -= 1
            if not held.users and held.parent:
                self._idle[held] = None
                self.available += len(held.slots)

    def take(self, count: int) -> NDArray[np.int64]:
        assert count <= self.available
        while self._free_count < count:
            oldest = next(iter(self._idle))
            assert oldest.parent is not None and not oldest.children
            del self._idle[oldest], oldest.parent.children[oldest.tokens[0]]
            self._push(oldest.slots)
        self.available -= count
        self._free_count -= count
        self.extent = max(self.extent, len(self._free) - self._free_count)
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, slots: NDArray[np.int64]) -> None:
        self.available += len(slots)
        self._push(slots)

    def _push(self, slots: NDArray[np.int64]) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _split(self, node: Node, length: int) -> Node:
        """Returns a new parent for the node, made of its first tokens. Whoever holds the node still does."""
        assert node.parent is not None
        upper = Node(node.parent, node.tokens[:length], node.slots[:length], node.users, {node.tokens[length]: node})
        node.parent.children[upper.tokens[0]] = upper
        node.parent, node.tokens, node.slots = upper, node.tokens[length:], node.slots[length:]
        return upper


PREFILL_TOKENS = 4096  # Between two tokens of the running samples.
HEADROOM = 8  # Free slots for each running sample before another joins, so that it is not evicted at once.


class Prefill(NamedTuple):
    """Tokens that have slots, and whose keys and values must be computed before the next decoding step."""

    pack: NDArray[np.int64]  # [3, T] Each token's id, position and slot.
    branches: list[Branch]  # Their paths are slots.
    images: ImageLayout | None


class BlockTable:
    def __init__(self, limits: Limits) -> None:
        self.slots = RadixCache(limits.cache_tokens)
        rows = limits.running
        self.table = np.empty((rows, limits.longest), np.int64)
        self.lengths = np.zeros(rows, np.int64)
        self.prefix_lengths = np.zeros(rows, np.int64)
        self.prefix_keys = np.zeros(rows, np.int64)  # The last slot of each prefix, which is equal for equal ones.
        self.shifts = np.zeros(rows, np.int64)  # See `Sample.shift`.
        self.rows: dict[Sample, int] = {}
        self._nodes: dict[Sample, Node] = {}
        self._free = list(range(rows))[::-1]
        self.queued: list[tuple[Ids, Branch]] = []  # Each branch, after the whole prefix that it ends.
        self._experts: NDArray[np.int16] | None = None  # By slot.

    def overfull(self) -> bool:
        return self.slots.available < len(self.rows)

    def room(self, tokens: int) -> int:
        """Of `tokens` in a pass, how many have slots. A pass that computes new prefixes is full already."""
        return 0 if self.queued else min(tokens, self.slots.available)

    def admit(self, sample: Sample) -> bool:
        """Whether the sample can start now. A long prefix is queued a chunk at a time (chunked prefill)."""
        prefix = sample.tokens[:-1]
        node, stored = self.slots.hold(prefix)
        fits = len(prefix) - stored + 1 + HEADROOM * len(self.rows) <= self.slots.available
        end = stored + max(PREFILL_TOKENS - sum(branch.length for _, branch in self.queued), 0)
        while stored < end < len(prefix) and isinstance(prefix[end], ImageToken):  # An image is never cut.
            end += 1
        chunk = prefix[stored:end]
        if fits and chunk:
            node = self.slots.extend(node, chunk)
            self.queued.append((prefix[:end], Branch(len(chunk), node.path())))
        if not fits or stored + len(chunk) < len(prefix):
            self.slots.release(node)
            return False
        row = self._free.pop()
        self._nodes[sample], self.rows[sample] = node, row
        self.table[row, : len(prefix)] = node.path()
        self.lengths[row] = self.prefix_lengths[row] = len(prefix)
        self.shifts[row] = sample.shift
        self.prefix_keys[row] = node.slots[-1] if prefix else -1
        return True

    def release(self, sample: Sample) -> None:
        row = self.rows.pop(sample)
        self._free.append(row)
        self.shorten(row, sample.length)  # It may have ended inside its draft.
        start, end = self.prefix_lengths[row], self.lengths[row]
        if sample.request.continues and end > start:
            self.slots.keep(sample.tokens[:end], self.table[row, start:end])
        else:
            self.slots.give_back(self.table[row, start:end])
        self.slots.release(self._nodes.pop(sample))

    def take_prefill(self) -> Prefill:
        queued, self.queued = self.queued, []
        packs = [np.array([with_placeholders(ids), range(len(ids)), it.path])[:, -it.length :] for ids, it in queued]
        images = None
        if any(has_images(ids) for ids, _ in queued):
            images = ImageLayout.joined(ImageLayout.of(ids)[-it.length :] for ids, it in queued)
        pack = np.concatenate([np.zeros((3, 0), np.int64), *packs], axis=1)
        return Prefill(pack, [branch for _, branch in queued], images)

    def extend(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """One more position in each row. Returns those positions, and their slots."""
        positions, slots = self.lengths[rows], self.slots.take(len(rows))
        self.table[rows, positions] = slots
        self.lengths[rows] += 1
        return positions, slots

    def extend_by_drafts(self, samples: Sequence[Sample]) -> NDArray[np.int64]:
        """[4, T] The id, row, position and slot of each sample's last token, and then of each token of its draft."""
        columns = []
        for sample in samples:
            row = self.rows[sample]
            for ahead, token in enumerate((sample.last_token, *sample.draft)):
                columns.append((token, row, self.lengths[row] + ahead))
        tokens, rows, positions = np.array(columns, np.int64).reshape(-1, 3).T
        slots = self.table[rows, positions] = self.slots.take(len(rows))
        np.add.at(self.lengths, rows, 1)
        return np.array([tokens, rows, positions, slots])

    def drop_rejected(self, drawn: Sequence[Sample]) -> None:
        """Free the slots of drafts that were wrong. `drawn` has a sample once for each of its new tokens."""
        for sample, count in Counter(drawn).items():
            if sample.draft:
                self.shorten(self.rows[sample], sample.length + count - 1)

    def shorten(self, row: int, length: int) -> None:
        if length < self.lengths[row]:
            self.slots.give_back(self.table[row, length : self.lengths[row]])
            self.lengths[row] = length

    def store_experts(self, slots: NDArray[np.int64], chosen: NDArray[np.int16]) -> None:
        if self._experts is None:
            self._experts = np.empty((self.slots.capacity, *chosen.shape[1:]), np.int16)
        self._experts[slots] = chosen

    def give_experts(self, samples: Sequence[Sample]) -> None:
        """Give samples that are about to get tokens the routed experts of all the tokens that they read for those."""
        assert self._experts is not None
        for sample, count in Counter(samples).items():
            last = sample.length - 1
            read = self.table[self.rows[sample], last if sample.ids else 0 : last + count]
            sample.experts.append(self._experts[read])
