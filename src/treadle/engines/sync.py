"""One weight sync between two groups of workers, as their driver sees it."""

from typing import Any, Protocol

from treadle.cluster.waiting import Call, wait
from treadle.cluster.workers import WorkerGroup
from treadle.weights.channels import CHANNELS, Route


class Syncing(Protocol):
    def run(self, version: int) -> None: ...


class Sync:
    """Moves the weights bucket by bucket. No buffer is filled again before every engine is done with it."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, route: Route) -> None:
        self._trainer = trainer
        self._engines = engines
        self._channel = CHANNELS[route.channel]
        specs = trainer.call("specs")[0]
        route = route.fitted(specs)
        self._buckets = len(route.cut(specs))
        sends = [self._channel.every_rank_sends or rank == 0 for rank in range(trainer.size)]
        tickets = self._wait([trainer.send_to(rank, "offer", specs, route, it) for rank, it in enumerate(sends)])
        ends = engines.size + 1
        joining = [
            engines.send_to(n, "accept", specs, route, tickets[self._source(n)], n + 1, ends)
            for n in range(engines.size)
        ]
        self._accepted = self._wait(
            [*joining, *(trainer.send_to(rank, "join", tickets[rank], ends) for rank in range(trainer.size))]
        )

    def run(self, version: int) -> None:
        lag = self._channel.lag
        for number in range(self._buckets + lag):
            sending = self._trainer.send("send", number) if number < self._buckets else []
            replies = self._wait([*sending, *(self._engines.send("receive", number - lag) if number >= lag else [])])
            if sending:
                sums = replies
            if number >= lag:
                self._received(number - lag)
        self._wait(
            [self._engines.send_to(n, "verify", sums[self._source(n)], version) for n in range(self._engines.size)]
        )

    def _received(self, number: int) -> None:
        """Every engine has this bucket."""

    def _source(self, engine: int) -> int:
        return engine if self._channel.every_rank_sends else 0

    def _wait(self, calls: list[Call]) -> list[Any]:
        return wait(calls, "the weight sync")
