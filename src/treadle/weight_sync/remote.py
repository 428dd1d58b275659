"""The turns that the trainer and the engines take, and the replacing of an engine that is lost meanwhile."""

import threading
from collections.abc import Callable

from treadle.errors import WorkerLost
from treadle.runtime.workers import Restarts, WorkerGroup
from treadle.weight_sync.transfer import Transfer


class RemoteSync:
    """Roles apart never sleep. Colocated, one is awake at a time, and only a sync has both models on a device."""

    def __init__(
        self,
        trainer: WorkerGroup,
        engines: WorkerGroup,
        connect: Callable[[], Transfer],
        sleep_level: int,
        restarts: Restarts,
    ) -> None:
        """`sleep_level` is 0 for roles apart too. Above that, the trainer starts out asleep."""
        self._trainer = trainer
        self._engines = engines
        self._connect = connect
        self._sleep_level = sleep_level
        self._restarts = restarts
        self._sync: Transfer | None = None
        self._version = 0
        self._training = False
        self._lent = True  # From a release to the next publish, the trainer is the loop's.
        self._closed = False
        self._turn = threading.Condition()  # The fleet mends from another thread.

    def release(self) -> None:
        with self._turn:
            self._lent = True
            self._despite_losses(self._release)

    def publish(self, version: int) -> None:
        with self._turn:
            self._version = version
            self._despite_losses(self._publish)
            self._lent = False
            self._turn.notify_all()

    def mend(self, lost: WorkerLost, still_lost: Callable[[], bool]) -> None:
        """Replace engines that were lost while serving. If the trainer is at work, its next publish does that."""
        with self._turn:
            while self._lent and not self._closed:
                self._turn.wait(1)
            if self._closed:
                raise lost
            if still_lost():
                self._despite_losses(self._publish, lost)

    def close(self) -> None:
        self._closed = True

    def _release(self) -> None:
        if self._sleep_level and not self._training:
            self._engines.call("pause")
            self._engines.call("release", self._sleep_level)
            self._trainer.call("wake")
            self._training = True

    def _publish(self) -> None:
        if self._sleep_level:
            self._release()
            self._trainer.call("release_gradients")
            self._engines.call("wake_weights")
        else:
            self._engines.call("pause")
        self._sync = self._sync or self._connect()
        self._sync.run(self._version)
        self._put_trainer_to_sleep()
        self._engines.call("resume", self._version)

    def _put_trainer_to_sleep(self) -> None:
        if self._training:
            self._trainer.call("sleep")
            self._training = False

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
        ranks = sorted(rank for role, rank in workers if role == self._engines.role)
        if len(ranks) < len(workers) or not self._engines.can_replace(ranks):
            raise lost  # A trainer rank is lost or caught in a collective, or a node has gone. All must start again.
        self._restarts.allow(lost, "the engine is replaced, and its requests are redone.")
        self._engines.replace(ranks)
        self._put_trainer_to_sleep()  # The new engine needs the device to load.
        self._engines.ready()
        self._sync = None
