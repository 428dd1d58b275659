"""The driver's side of a sync: the turns that trainer and engines take, and replacing an engine."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from treadle.errors import Diverged, WorkerLost
from treadle.images import FIRST_ID, images_in
from treadle.protocols import Learner
from treadle.records import HeadOutputs, Ids, Turn
from treadle.runtime.workers import Restarts, WorkerGroup
from treadle.system.files import replacing, write_files
from treadle.weight_sync.receiver import StagingReceiver


class Transfer(Protocol):
    def run(self, version: int) -> None: ...


PROBE_TOKENS = 128


def make_probe(learner: Learner, prompt: Ids) -> Callable[[], Turn]:
    """The end of a real prompt's text: rounding is larger on random tokens. Any image of its own tests the tower."""
    text = tuple(token for token in prompt if token < FIRST_ID)
    tokens = text[-PROBE_TOKENS:] if len(text) > 8 else tuple(range(100, 132))
    image: Ids = ()
    for start, last in images_in(prompt)[-1:]:
        image = (prompt[start],) * last.tokens
    turn = Turn(image + tokens[:1], tokens[1:], (), (), "stop")

    def scored() -> Turn:
        logprobs = tuple(learner.score([turn], HeadOutputs(temperature=1)).logprob.tolist())
        if not all(map(math.isfinite, logprobs)):  # That a server cannot reproduce them is then no fault of its own.
            raise Diverged
        return replace(turn, logprobs=logprobs)

    return scored


@dataclass(frozen=True)
class FolderTransfer:
    """To servers that were already running, which load a Hugging Face folder."""

    learner: Learner
    servers: WorkerGroup[StagingReceiver]
    folder: Path
    description: Mapping[str, bytes]
    probe: Callable[[], Turn]

    def run(self, version: int) -> None:
        with replacing(self.folder) as draft:
            write_files(draft, self.description)
            self.learner.export(draft)
        self.servers.call(StagingReceiver.reload, self.folder, version)
        self.servers.call(StagingReceiver.expect, self.probe())


class TrainerWorker(Protocol):
    def release_gradients(self) -> None: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


class EngineWorker(Protocol):
    async def pause(self) -> None: ...

    async def release(self, level: int) -> None: ...

    async def wake_weights(self) -> None: ...

    async def resume(self, version: int) -> None: ...


@dataclass
class RemoteSync:
    """Roles apart never sleep. Colocated, one is awake at a time, and only a sync has both models on a device."""

    engines: WorkerGroup[EngineWorker]
    connect: Callable[[], Transfer] | None  # Without it, the engines keep the weights that they loaded.
    trainer: WorkerGroup[TrainerWorker] | None  # If it takes turns with the engines. It then starts out asleep.
    sleep_level: int
    restarts: Restarts
    ready: Callable[[Sequence[int]], object]  # Finishes the start of ranks that have been replaced.

    def __post_init__(self) -> None:
        self._transfer: Transfer | None = None
        self._version = 0
        self._trainer_awake = False
        self._released = True  # From a release to the next publish, only the loop may call the trainer.
        self._closed = False
        self._turn = threading.Condition()  # The router calls `recover` from another thread.

    def release(self) -> None:
        with self._turn:
            self._released = True
            self._despite_losses(self._release)

    def publish(self, version: int) -> None:
        with self._turn:
            self._version = version
            self._despite_losses(self._publish)
            self._released = False
            self._turn.notify_all()

    def recover(self, lost: WorkerLost, still_lost: Callable[[], bool]) -> None:
        """Replace engines that were lost while serving. If the trainer is at work, its next publish does that."""
        with self._turn:
            while self._released and not self._closed:
                self._turn.wait(1)
            if self._closed:
                raise lost
            if still_lost():
                self._despite_losses(self._publish, lost)

    def close(self) -> None:
        self._closed = True

    def _release(self) -> None:
        if self.trainer and not self._trainer_awake:
            self.engines.call(EngineWorker.pause)
            self.engines.call(EngineWorker.release, self.sleep_level)
            self.trainer.call(TrainerWorker.wake)
            self._trainer_awake = True

    def _publish(self) -> None:
        if self.trainer:
            self._release()
            self.trainer.call(TrainerWorker.release_gradients)
            self.engines.call(EngineWorker.wake_weights)
        elif self.connect:
            self.engines.call(EngineWorker.pause)
        if self.connect:
            self._transfer = self._transfer or self.connect()
            self._transfer.run(self._version)
        self._put_trainer_to_sleep()
        self.engines.call(EngineWorker.resume, self._version)

    def _put_trainer_to_sleep(self) -> None:
        if self.trainer and self._trainer_awake:
            self.trainer.call(TrainerWorker.sleep)
            self._trainer_awake = False

    def _despite_losses(self, action: Callable[[], None], lost: WorkerLost | None = None) -> None:
        while True:
            if lost:
                self._replace(lost)
            try:
                return action()
            except WorkerLost as error:
                lost = error

    def _replace(self, lost: WorkerLost) -> None:
        workers = {*lost.lost, *lost.stuck}
        ranks = sorted(rank for role, rank in workers if role == self.engines.role)
        only_engines, span = len(ranks) == len(workers), self.engines.span
        ranks = sorted({rank - rank % span + offset for rank in ranks for offset in range(span)})  # Whole replicas.
        if not (only_engines and self.engines.can_replace(ranks)):
            raise lost  # A trainer rank is lost or caught in a collective, or a node has gone. All must start again.
        self.restarts.allow(lost, "the engine is replaced, and its requests are redone.")
        self.engines.replace(ranks)
        self._put_trainer_to_sleep()  # The new engine needs the device to load.
        self.ready(ranks)
        self._transfer = None
