"""One weight sync between two groups of workers, as their driver sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from treadle.protocols import Learner
from treadle.records import HeadOutputs, Ids, Turn
from treadle.runtime.waiting import RemoteCall, wait
from treadle.runtime.workers import WorkerGroup
from treadle.system.files import replacing, write_files
from treadle.weight_sync.channels import CHANNELS, TransferSettings


class Transfer(Protocol):
    def run(self, version: int) -> None: ...


class BucketTransfer:
    """Moves the weights bucket by bucket. No buffer is filled again before every engine is done with it."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, route: TransferSettings) -> None:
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

    def _wait(self, calls: list[RemoteCall]) -> list[Any]:
        return wait(calls, "the weight sync")


PROBE_TOKENS = 128


def make_probe(learner: Learner, prompt: Ids) -> Callable[[], Turn]:
    """The end of a real prompt: rounding is larger on random tokens."""
    tokens = prompt[-PROBE_TOKENS:] if len(prompt) > 8 else tuple(range(100, 132))
    turn = Turn(tokens[:1], tokens[1:], (), (), "stop")
    return lambda: replace(turn, logprobs=tuple(learner.score([turn], HeadOutputs(temperature=1)).logprob.tolist()))


class StagedTransfer(BucketTransfer):
    """To servers that we started. Each bucket is loaded as soon as all their devices have it."""

    def __init__(
        self, trainer: WorkerGroup, engines: WorkerGroup, route: TransferSettings, probe: Callable[[], Turn]
    ) -> None:
        super().__init__(trainer, engines, replace(route, whole=True))
        self._probe = probe

    def run(self, version: int) -> None:
        super().run(version)
        self._engines.call("expect", self._probe())

    def _received(self, number: int) -> None:
        span, leaders = self._engines.span, self._engines.leaders
        self._wait([self._engines.send_to(n, "load", number, self._accepted[n : n + span]) for n in leaders])


@dataclass(frozen=True)
class FolderTransfer:
    """To servers that were already running, which load a Hugging Face folder."""

    learner: Learner
    engines: WorkerGroup
    folder: Path
    description: Mapping[str, bytes]
    probe: Callable[[], Turn]

    def run(self, version: int) -> None:
        with replacing(self.folder) as draft:
            write_files(draft, self.description)
            self.learner.export(draft)
        self.engines.call("reload", self.folder, version)
        self.engines.call("expect", self.probe())
