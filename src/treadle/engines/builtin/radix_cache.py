"""Allocates the KV cache's slots, with prefix caching. A slot holds one token's keys and values, in every layer.

Prefixes live in a radix tree, so that samples and prompts store what they have in common once. A prefix that nobody
uses stays until its slots are needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle.records import Ids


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
