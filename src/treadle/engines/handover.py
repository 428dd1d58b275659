"""Weight sync between processes, and the turns that colocated roles take on their devices."""

from typing import Any

from treadle.cluster.waiting import Call, wait
from treadle.cluster.workers import WorkerGroup
from treadle.weights.buckets import cut
from treadle.weights.channels import CHANNELS, Route


class Sync:
    """Moves the weights bucket by bucket. No buffer is filled again before every engine is done with it."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, route: Route) -> None:
        self._trainer = trainer
        self._engines = engines
        self._channel = CHANNELS[route.channel]
        specs = trainer.call("specs")[0]
        route = route.fitted(specs)
        self._buckets = len(cut(specs, route.bucket_bytes))
        sends = [self._channel.every_rank_sends or rank == 0 for rank in range(trainer.size)]
        tickets = self._wait([trainer.send_to(rank, "offer", specs, route, it) for rank, it in enumerate(sends)])
        ends = engines.size + 1
        joining = [
            engines.send_to(n, "accept", specs, route, tickets[self._source(n)], n + 1, ends)
            for n in range(engines.size)
        ]
        self._wait([*joining, *(trainer.send_to(rank, "join", tickets[rank], ends) for rank in range(trainer.size))])

    def run(self, version: int) -> None:
        lag = self._channel.lag
        for number in range(self._buckets + lag):
            sending = self._trainer.send("send", number) if number < self._buckets else []
            self._wait([*sending, *(self._engines.send("receive", number - lag) if number >= lag else [])])
        sums = self._wait(self._trainer.send("finish"))
        self._wait(
            [self._engines.send_to(n, "verify", sums[self._source(n)], version) for n in range(self._engines.size)]
        )

    def _source(self, engine: int) -> int:
        return engine if self._channel.every_rank_sends else 0

    def _wait(self, calls: list[Call]) -> list[Any]:
        return wait(calls, "the weight sync")


class Apart:
    """Each role has its own devices, so nothing sleeps."""

    def __init__(self, engines: WorkerGroup, sync: Sync) -> None:
        self._engines = engines
        self._sync = sync

    def release(self) -> None:
        pass

    def publish(self, version: int) -> None:
        self._engines.call("pause")
        self._sync.run(version)
        self._engines.call("resume", version)


class Colocated:
    """One role is awake at a time. Only for the sync are both models' weights on a device together."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, sync: Sync, sleep_level: int) -> None:
        """The trainer starts out asleep."""
        self._trainer = trainer
        self._engines = engines
        self._sync = sync
        self._sleep_level = sleep_level
        self._training = False

    def release(self) -> None:
        if not self._training:
            self._engines.call("pause")
            self._engines.call("release", self._sleep_level)
            self._trainer.call("wake")
            self._training = True

    def publish(self, version: int) -> None:
        self.release()
        self._trainer.call("offload_optimizer")
        self._engines.call("wake_weights")
        self._sync.run(version)
        self._trainer.call("sleep")
        self._engines.call("resume", version)
        self._training = False
