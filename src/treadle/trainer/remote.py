"""A trainer on other processes, as the algorithm sees it: a batch is dealt to the ranks, and their scores joined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treadle.algorithms.packing import deal, in_order
from treadle.cluster.waiting import wait
from treadle.cluster.workers import WorkerGroup
from treadle.protocols import Loss
from treadle.records import NOTHING_MORE, Ask, Batch, Scores, Turn, Update


@dataclass(frozen=True)
class RemoteScorer:
    ranks: WorkerGroup
    model: str = "policy"

    def score(self, turns: Sequence[Turn], ask: Ask = NOTHING_MORE) -> Scores[NDArray[Any]]:
        hands = deal(turns, len(leaders := self.ranks.leaders))
        parts = [hand.of(Batch(tuple(turns), ask=ask)) for hand in hands]
        calls = [
            self.ranks.send_to(rank, "score", it.turns, it.ask, self.model)
            for rank, it in zip(leaders, parts, strict=True)
        ]
        return in_order(hands, wait(calls, "scoring"))


class RemoteLearner(RemoteScorer):
    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        hands = deal(batch.turns, self.ranks.size)
        calls = [self.ranks.send_to(rank, "update", hand.of(batch), loss, step) for rank, hand in enumerate(hands)]
        updates: list[Update] = wait(calls, "the update")
        scores = in_order(hands, [update.scores for update in updates])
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
