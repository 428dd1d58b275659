"""Packs turns into micro-batches, in which every shared prefix is computed once.

Sorted, each sequence shares its longest prefix with the one just before it. So no tree is ever built: a sequence adds
the tokens that its predecessor lacks, as one branch, and takes the rest of its path from there.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.images import FIRST_ID, ImageLayout, with_placeholders
from treadle.records import Batch, Branch, Ids, PackedBatch, Scores, Turn


@dataclass(frozen=True)
class _Row:
    turn: Turn
    index: int  # Of the turn in the batch.
    inputs: NDArray[np.int64]  # The context and the sampled ids, less the last, which predicts nothing.
    places: NDArray[np.int64]  # Of its sampled ids among the batch's.

    @property
    def ids(self) -> Ids:
        """`inputs`, with their images."""
        return self.turn.context + self.turn.ids[:-1]


_Placed = tuple[_Row, int]  # With the number of tokens that it shares with the row before.


@dataclass(frozen=True)
class BatchShard:
    """One rank's part of a batch."""

    members: tuple[int, ...]  # Which of the batch's turns it holds.
    places: NDArray[np.int64]  # Of their sampled ids among the batch's.

    def of(self, batch: Batch) -> Batch:
        ask = batch.ask
        ids = None if ask.ids is None else ask.ids[self.places]
        return Batch(
            tuple(batch.turns[member] for member in self.members),
            {name: column[self.places] for name, column in batch.columns.items()},
            replace(ask, ids=ids, teacher_turns=tuple(ask.teacher_turns[m] for m in self.members if ask.teacher_turns)),
        )


_NONE, _ZERO = np.zeros(0, np.int64), np.zeros(1, np.int64)
PADDING = PackedBatch(_ZERO, _ZERO, (Branch(1, _ZERO),), _NONE, _NONE, _NONE)  # For a rank that has run out of work.


def pack(turns: Sequence[Turn], budget: int, share: bool = True, elastic: bool = False) -> list[PackedBatch]:
    """Packed batches of at most `budget` tokens, unless one unit is longer. Each repeats the prefix that it needs.

    Without `share` every turn is a branch of its own, and the budget counts them as padded to the longest. An
    `elastic` budget does not count the prefix that a turn shares with the last, so a long prompt is not computed again
    for each of its samples. A packed batch then exceeds the budget by less than the longest turn.
    """
    units = _units(turns)
    if not share:
        units = [sorted(unit, key=lambda row: -len(row.inputs)) for unit in units]
        units.sort(key=lambda unit: -len(unit[0].inputs))
    parts: list[list[_Placed]] = []
    used = 0

    def added(unit: list[_Row], part: list[_Placed]) -> tuple[list[_Placed], int]:
        if share:
            return _following(part[-1][0] if part else None, unit)
        return [(row, 0) for row in unit], len(unit) * len((part[0][0] if part else unit[0]).inputs)

    for unit in units:
        placed, cost = added(unit, parts[-1] if parts else [])
        if parts and (used + cost <= budget + placed[0][1] * elastic or cost == 0):
            parts[-1] += placed
            used += cost
        else:
            placed, used = added(unit, [])
            parts.append(placed)
    return [_packed_batch(part) for part in parts]


def split_across_ranks(turns: Sequence[Turn], ranks: int) -> list[BatchShard]:
    """Shards with about equal numbers of tokens to compute. A group is divided only where two shards meet."""
    units = _units(turns)
    costs = [_following(last, unit)[1] for last, unit in zip([None, *(it[-1] for it in units)], units, strict=False)]
    shards: list[list[_Row]] = [[] for _ in range(ranks)]
    total = sum(costs)
    for unit, cost, end in zip(units, costs, itertools.accumulate(costs), strict=True):
        shards[min((2 * end - cost) * ranks // (2 * total), ranks - 1)] += unit
    return [
        BatchShard(tuple(r.index for r in shard), np.concatenate([_NONE, *(r.places for r in shard)]))
        for shard in shards
    ]


def in_order(parts: Sequence[PackedBatch | BatchShard], scores: Sequence[Scores[NDArray[Any]]]) -> Scores[NDArray[Any]]:
    """The scores of all of a batch's micro-batches, or of all its shards, put back in the batch's order."""
    filled = [(part, its) for part, its in zip(parts, scores, strict=True) if part.members]
    if not filled:
        return Scores(np.zeros(0, np.float32), np.zeros(0, np.float32))
    count = sum(len(part.places) for part, _ in filled)
    joined = {name: np.empty((count, *it.shape[1:]), it.dtype) for name, it in filled[0][1].columns().items()}
    for part, its in filled:
        for name, values in its.columns().items():
            joined[name][part.places] = values
    experts = {m: chosen for part, its in filled for m, chosen in zip(part.members, its.experts, strict=False)}
    return Scores(**joined, experts=tuple(experts[member] for member in sorted(experts)))


def _units(turns: Sequence[Turn]) -> list[list[_Row]]:
    """What is never split: a turn, or those that go `together`."""
    units: dict[object, list[_Row]] = {}
    for row in _rows(turns):
        units.setdefault((row.index,) if row.turn.together is None else row.turn.together, []).append(row)
    return list(units.values())


def _following(last: _Row | None, unit: Sequence[_Row]) -> tuple[list[_Placed], int]:
    """A unit's rows after the `last`, and how many tokens they add."""
    befores = zip([last, *unit], unit, strict=False)
    placed = [(row, _common_prefix(before, row) if before else 0) for before, row in befores]
    return placed, sum(len(row.inputs) - shared for row, shared in placed)


def _rows(turns: Sequence[Turn]) -> list[_Row]:
    starts = list(itertools.accumulate((len(turn.ids) for turn in turns), initial=0))
    rows = [
        _Row(turn, index, _inputs(turn), np.arange(starts[index], starts[index + 1]))
        for index, turn in enumerate(turns)
        if turn.ids
    ]
    return sorted(rows, key=lambda row: row.inputs.astype(">i8").tobytes())  # That is the order of the ids.


def _inputs(turn: Turn) -> NDArray[np.int64]:
    return np.concatenate([as_array(turn.context, np.int64), as_array(turn.ids, np.int64)[:-1]])


def as_array(values: Sequence[float], dtype: type[np.int64 | np.float32]) -> NDArray[Any]:
    """Twice as fast as `np.array`, which the driver feels with millions of tokens a step."""
    return np.frombuffer(struct.pack(f"{len(values)}{np.dtype(dtype).char}", *values), dtype)


def _common_prefix(first: _Row, second: _Row) -> int:
    """How many leading tokens two rows share. Equal tokens that were routed to different experts are not shared."""
    length = min(len(first.inputs), len(second.inputs))
    differs = first.inputs[:length] != second.inputs[:length]
    ours, theirs = first.turn.experts, second.turn.experts
    if ours is not None and theirs is not None:
        differs |= (np.sort(ours[:length]) != np.sort(theirs[:length])).any(axis=(1, 2))
    return int(differs.argmax()) if differs.any() else length


def _packed_batch(rows: Sequence[_Placed]) -> PackedBatch:
    positions, branches, paths = [], [], []
    path, size = _NONE, 0
    for row, shared in rows:
        added = len(row.inputs) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        paths.append(path)
        size += added
        positions.append(np.arange(shared, len(row.inputs)))
        if added:
            branches.append(Branch(added, path))
    experts = [row.turn.experts[shared:] for row, shared in rows if row.turn.experts is not None]
    assert len(experts) in (0, len(rows)), "Either all of a batch's turns have their experts, or none."
    tokens, images = np.concatenate([row.inputs[shared:] for row, shared in rows]), None
    if tokens.max() >= FIRST_ID:
        tokens = np.array([token for row, shared in rows for token in with_placeholders(row.ids)[shared:]], np.int64)
        images = ImageLayout.joined(ImageLayout.of(row.ids)[shared:] for row, shared in rows)
    return PackedBatch(
        tokens=tokens,
        positions=np.concatenate(positions),
        branches=tuple(branches),
        sources=np.concatenate([path[-len(row.places) :] for path, (row, _) in zip(paths, rows, strict=True)]),
        targets=np.concatenate([row.turn.ids for row, _ in rows]),
        places=np.concatenate([row.places for row, _ in rows]),
        members=tuple(row.index for row, _ in rows),
        paths=tuple(paths),
        experts=np.concatenate(experts) if experts else None,
        images=images,
    )
