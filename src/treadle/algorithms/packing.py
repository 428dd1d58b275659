"""Turns to forests, in which every shared prefix is computed once.

Sorted, each sequence shares its longest prefix with the one just before it. So no tree is ever built: a sequence adds
the tokens that its predecessor lacks, as one branch, and takes the rest of its path from there.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.records import Branch, Forest, Turn


@dataclass(frozen=True)
class _Row:
    inputs: NDArray[np.int64]  # The context and the sampled ids, less the last, which predicts nothing.
    targets: NDArray[np.int64]
    place: int  # Of its first target among the batch's tokens.


def pack(turns: Sequence[Turn], budget: int, share: bool = True) -> list[Forest]:
    """Forests of at most `budget` tokens, but for a single turn that is longer. Each repeats the prefix that it needs.

    Without `share` every turn is a branch of its own, and the budget counts them as padded to the longest.
    """
    places = itertools.accumulate((len(turn.ids) for turn in turns), initial=0)
    rows = [
        _Row(np.array(turn.context + turn.ids[:-1], np.int64), np.array(turn.ids, np.int64), place)
        for turn, place in zip(turns, places, strict=False)
        if turn.ids
    ]
    rows.sort(key=lambda row: row.inputs.tolist() if share else [-len(row.inputs)])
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


def _common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _forest(rows: Sequence[tuple[_Row, int]]) -> Forest:
    """Each row comes with the number of tokens that it shares with the one before."""
    tokens, positions, branches, sources, places = [], [], [], [], []
    path, size = np.zeros(0, np.int64), 0
    for row, shared in rows:
        added = len(row.inputs) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        size += added
        if added:
            tokens.append(row.inputs[shared:])
            positions.append(np.arange(shared, len(row.inputs)))
            branches.append(Branch(added, path))
        sources.append(path[-len(row.targets) :])
        places.append(row.place + np.arange(len(row.targets)))
    targets = [row.targets for row, _ in rows]
    join = np.concatenate
    return Forest(join(tokens), join(positions), tuple(branches), join(sources), join(targets), join(places))
