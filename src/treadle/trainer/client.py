"""A trainer on other processes, as the algorithm sees it: a batch is dealt to the ranks, and their scores joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treadle.algorithms.packing import BatchShard, in_order, split_across_ranks
from treadle.protocols import Loss
from treadle.records import LOGPROBS_ONLY, Batch, HeadOutputs, Scores, Turn, Update
from treadle.runtime.waiting import wait
from treadle.runtime.workers import WorkerGroup


@dataclass(frozen=True)
class RemoteScorer:
    ranks: WorkerGroup
    model: str = "policy"

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        shards, scores = self._deal(
            Batch(tuple(turns), ask=ask), "scoring", lambda it: ("score", it.turns, it.ask, self.model)
        )
        return in_order(shards, scores)

    def _deal(
        self, batch: Batch, phase: str, call: Callable[[Batch], tuple[Any, ...]]
    ) -> tuple[list[BatchShard], list[Any]]:
        """All the ranks of one replica of the model get its shard, and the first of its last stage answers."""
        ranks = self.ranks
        shards = split_across_ranks(batch.turns, ranks.size // (ranks.span * ranks.stages))
        calls = [call(shard.of(batch)) for shard in shards]
        replies = wait([ranks.send_to(n, *calls[n // ranks.span % len(shards)]) for n in range(ranks.size)], phase)
        return shards, [replies[rank] for rank in ranks.leaders[-len(shards) :]]


class RemoteLearner(RemoteScorer):
    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        shards, updates = self._deal(batch, "the update", lambda part: ("update", part, loss, step))
        scores = in_order(shards, [update.scores for update in updates])
        return replace(updates[0], loss=sum(update.loss for update in updates), scores=scores)

    def export(self, folder: Path, adapter: bool = False) -> None:
        if error := self.ranks.call("export", folder, adapter)[0]:
            raise error


@dataclass(frozen=True)
class RemoteState:
    ranks: WorkerGroup

    def stage(self) -> None:
        wait(self.ranks.send("stage"), "the staging of a checkpoint")

    def write(self, folder: Path, seconds: float, silence: float) -> None:
        calls = self.ranks.send("write_aside", folder, seconds, silence)
        wait([replace(call, timeout=seconds + call.timeout) for call in calls], "the writing of a checkpoint")

    def stop_writing(self) -> None:
        wait(self.ranks.send("stop_writing_aside"), "the writing of a checkpoint")

    def load(self, folder: Path) -> str | None:
        return next(filter(None, wait(self.ranks.send("load", folder), "the loading of a checkpoint")), None)
