"""Turns to forests, in which every shared prefix is computed once.

Sorted, each sequence shares its longest prefix with the one just before it. So no tree is ever built: a sequence adds
the tokens that its predecessor lacks, as one branch, and takes the rest of its path from there.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.records import Branch, Forest, Scores, Turn


@dataclass(frozen=True)
class _Row:
    turn: Turn
    inputs: NDArray[np.int64]  # The context and the sampled ids, less the last, which predicts nothing.
    places: NDArray[np.int64]  # Of its sampled ids among the batch's.


@dataclass(frozen=True)
class Hand:
    """One rank's part of a batch."""

    turns: tuple[Turn, ...]
    places: NDArray[np.int64]  # Of their sampled ids among the batch's.


_NONE, _ZERO = np.zeros(0, np.int64), np.zeros(1, np.int64)
PADDING = Forest(_ZERO, _ZERO, (Branch(1, _ZERO),), _NONE, _NONE, _NONE)  # For a rank that has run out of work.


def pack(turns: Sequence[Turn], budget: int, share: bool = True) -> list[Forest]:
    """Forests of at most `budget` tokens, but for a single turn that is longer. Each repeats the prefix that it needs.

    Without `share` every turn is a branch of its own, and the budget counts them as padded to the longest.
    """
    rows = _rows(turns)
    if not share:
        rows.sort(key=lambda row: -len(row.inputs))
    parts: list[list[tuple[_Row, int]]] = []
    used = 0
    for row in rows:
        shared = _common_prefix(parts[-1][-1][0].inputs, row.inputs) if share and parts else 0
        cost = len(row.inputs) - shared if share or not parts else len(parts[-1][0][0].inputs)
        if parts and (used + cost <= budget or cost == 0):
            parts[-1].append((row, shared))
            used += cost
        else:
            parts.append([(row, 0)])
            used = len(row.inputs)
    return [_forest(part) for part in parts]


def deal(turns: Sequence[Turn], ranks: int) -> list[Hand]:
    """Parts with about equal numbers of tokens to compute. Only where two parts meet can a group be divided."""
    rows = _rows(turns)
    shared = [0, *(_common_prefix(first.inputs, second.inputs) for first, second in itertools.pairwise(rows))]
    costs = [len(row.inputs) - common for row, common in zip(rows, shared, strict=False)]
    hands: list[list[_Row]] = [[] for _ in range(ranks)]
    total = sum(costs)
    for row, cost, end in zip(rows, costs, itertools.accumulate(costs), strict=True):
        hands[min((2 * end - cost) * ranks // (2 * total), ranks - 1)].append(row)
    return [Hand(tuple(r.turn for r in hand), np.concatenate([_NONE, *(r.places for r in hand)])) for hand in hands]


def in_order(
    places: Sequence[NDArray[np.int64]], parts: Sequence[Scores[NDArray[np.float32]]]
) -> Scores[NDArray[np.float32]]:
    """The scores of all of a batch's forests, or of all its hands, put back in the batch's order."""
    logprob, entropy = np.empty((2, sum(map(len, places))), np.float32)
    for where, part in zip(places, parts, strict=True):
        logprob[where], entropy[where] = part.logprob, part.entropy
    return Scores(logprob, entropy)


def _rows(turns: Sequence[Turn]) -> list[_Row]:
    starts = itertools.accumulate((len(turn.ids) for turn in turns), initial=0)
    placed = sorted(zip(turns, starts, strict=False), key=lambda pair: pair[0].context + pair[0].ids[:-1])
    return [
        _Row(turn, np.array(turn.context + turn.ids[:-1], np.int64), start + np.arange(len(turn.ids)))
        for turn, start in placed
        if turn.ids
    ]


def _common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _forest(rows: Sequence[tuple[_Row, int]]) -> Forest:
    """Each row comes with the number of tokens that it shares with the one before."""
    tokens, positions, branches, sources = [], [], [], []
    path, size = _NONE, 0
    for row, shared in rows:
        added = len(row.inputs) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        size += added
        if added:
            tokens.append(row.inputs[shared:])
            positions.append(np.arange(shared, len(row.inputs)))
            branches.append(Branch(added, path))
        sources.append(path[-len(row.places) :])
    targets, places = [row.turn.ids for row, _ in rows], [row.places for row, _ in rows]
    join = np.concatenate
    return Forest(join(tokens), join(positions), tuple(branches), join(sources), join(targets), join(places))
