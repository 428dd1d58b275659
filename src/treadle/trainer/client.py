"""A group of workers as the algorithm sees it: a batch is split across the ranks, and their scores are joined."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.algorithms.packing import BatchShard, in_order, split_across_ranks
from treadle.algorithms.reporting import added_up
from treadle.protocols import Loss
from treadle.records import LOGPROBS_ONLY, Batch, HeadOutputs, Scores, Turn, Update
from treadle.runtime.waiting import RemoteCall, wait
from treadle.runtime.workers import WorkerGroup
from treadle.system.imports import Unpickled
from treadle.system.urls import Location
from treadle.trainer.rank import Rank


class ScoringWorker(Protocol):
    def score(self, turns: Sequence[Turn], ask: HeadOutputs, role: str | None) -> Any:
        """`role` picks a frozen model that is inside the trainer. None is the worker's own model."""


@dataclass(frozen=True)
class RemoteScorer:
    ranks: WorkerGroup[ScoringWorker]
    role: str | None = None

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        def send(replica: Sequence[int], part: Batch) -> list[RemoteCall]:
            return self.ranks.send_to_each(replica, ScoringWorker.score, part.turns, part.ask, self.role)

        return in_order(*_scatter(self.ranks, Batch(tuple(turns), ask=ask), send, "scoring"))


@dataclass(frozen=True)
class RemoteTrainer:
    """Both the `Learner` and its `State`."""

    ranks: WorkerGroup[Rank]

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        return RemoteScorer(self.ranks).score(turns, ask)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        def send(replica: Sequence[int], part: Batch) -> list[RemoteCall]:
            return self.ranks.send_to_each(replica, Rank.update, part, loss, step)

        shards, updates = _scatter(self.ranks, batch, send, "the update")
        scores = in_order(shards, [update.scores for update in updates])
        reported = added_up(update.reported for update in updates)
        return replace(updates[0], loss=sum(update.loss for update in updates), scores=scores, reported=reported)

    def export(self, folder: Path, adapter: bool = False) -> None:
        if error := self.ranks.call(Rank.export, folder, adapter)[0]:
            raise error

    def prepare(self) -> None:
        self.ranks.call(Rank.prepare)

    def stage(self) -> None:
        wait(self.ranks.send(Rank.stage), "the staging of a checkpoint")

    def write(self, folder: Location, seconds: float, silence: float, storage: bytes | None = None) -> None:
        calls = self.ranks.send(Rank.write_aside, folder, seconds, silence, storage)
        wait([replace(call, timeout=seconds + call.timeout) for call in calls], "the writing of a checkpoint")

    def stop_writing(self) -> None:
        wait(self.ranks.send(Rank.stop_writing_aside), "the writing of a checkpoint")

    def load(self, folder: Location, storage: bytes | None = None) -> str | None:
        problems = wait(self.ranks.send(Rank.load, folder, storage), "the loading of a checkpoint")
        return next(filter(None, problems), None)


class SleepingTrainer(RemoteTrainer):
    """One that shares its devices, and is awake only during a call."""

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        self.ranks.call(Rank.wake)
        yield
        self.ranks.call(Rank.sleep)

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        with self._awake():
            return super().score(turns, ask)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        with self._awake():
            return super().update(batch, loss, step)

    def export(self, folder: Path, adapter: bool = False) -> None:
        with self._awake():
            super().export(folder, adapter)

    def prepare(self) -> None:
        with self._awake():
            super().prepare()

    def stage(self) -> None:
        with self._awake():
            super().stage()

    def load(self, folder: Location, storage: bytes | None = None) -> str | None:
        with self._awake():
            return super().load(folder, storage)


@dataclass(frozen=True)
class JointState:
    """That of every role that trains. The policy's is in a checkpoint's own folder, and each other's in its name."""

    policy: RemoteTrainer
    others: Mapping[str, RemoteTrainer]

    @property
    def _by_folder(self) -> dict[str, RemoteTrainer]:
        return {"": self.policy, **self.others}

    def prepare(self) -> None:
        for trainer in self._by_folder.values():
            trainer.prepare()

    def stage(self) -> None:
        for trainer in self._by_folder.values():
            trainer.stage()

    def write(self, folder: Location, seconds: float, silence: float, storage: bytes | None = None) -> None:
        deadline = time.monotonic() + seconds
        for name, trainer in self._by_folder.items():
            if isinstance(folder, Path):
                (folder / name).mkdir(exist_ok=True)
            trainer.write(folder / name, deadline - time.monotonic(), silence, storage)

    def stop_writing(self) -> None:
        for trainer in self._by_folder.values():
            trainer.stop_writing()

    def load(self, folder: Location, storage: bytes | None = None) -> str | None:
        """A role that the checkpoint's run lacked starts afresh."""
        stored = {name: trainer for name, trainer in self._by_folder.items() if not name or (folder / name).is_dir()}
        return next(filter(None, (trainer.load(folder / name, storage) for name, trainer in stored.items())), None)


def _scatter(
    ranks: WorkerGroup[Any], batch: Batch, send: Callable[[Sequence[int], Batch], list[RemoteCall]], phase: str
) -> tuple[list[BatchShard], list[Any]]:
    """All the ranks of one replica of the model get the same shard, and the first of its last stage answers."""
    replicas = ranks.size // (ranks.span * ranks.stages)
    shards = split_across_ranks(batch.turns, replicas)
    calls = []
    for number, shard in enumerate(shards):
        leaders = ranks.leaders[number::replicas]
        replica = [rank for leader in leaders for rank in range(leader, leader + ranks.span)]
        calls += send(replica, _for_the_wire(shard.of(batch)) if ranks.size > 1 else shard.of(batch))
    replies = dict(zip((call.rank for call in calls), wait(calls, phase), strict=True))
    return shards, [replies[rank] for rank in ranks.leaders[-replicas:]]


def _for_the_wire(batch: Batch) -> Batch:
    """What the engine said of the tokens is most of a turn's size, and a loss finds it among the columns."""
    turns = tuple(replace(turn, logprobs=(), versions=(), alternatives=()) for turn in batch.turns)
    return replace(batch, turns=turns, columns={name: _in_runs(column) for name, column in batch.columns.items()})


def _in_runs(column: NDArray[Any]) -> Any:
    """Most columns have one value a turn. Such a one is pickled as its runs, and arrives as itself."""
    if column.ndim != 1 or not len(column):
        return column
    differs = column[1:] != column[:-1]
    if np.count_nonzero(differs) > len(column) // 8:
        return column
    starts = np.flatnonzero(np.r_[True, differs])
    return Unpickled(np.repeat, (column[starts], np.diff(starts, append=len(column))))
