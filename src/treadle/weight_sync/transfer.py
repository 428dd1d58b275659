"""One weight sync between two groups of workers, as their driver sees it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from treadle.protocols import Learner
from treadle.records import HeadOutputs, Ids, Turn
from treadle.runtime.waiting import RemoteCall, wait
from treadle.runtime.workers import WorkerGroup
from treadle.system.files import replacing, write_files
from treadle.weight_sync.channels import CHANNELS, TransferSettings
from treadle.weight_sync.endpoints import StagingReceiver, WeightReceiver, WeightSender


class Transfer(Protocol):
    def run(self, version: int) -> None: ...


class BucketTransfer:
    """Moves the weights bucket by bucket. No buffer is filled again before every engine is done with it."""

    def __init__(
        self, trainer: WorkerGroup[WeightSender], engines: WorkerGroup[WeightReceiver], settings: TransferSettings
    ) -> None:
        self._trainer = trainer
        self._engines = engines
        self._channel = CHANNELS[settings.channel]
        specs = trainer.call(WeightSender.specs)[0]
        settings = settings.fitted(specs)
        self._buckets = len(settings.cut(specs))
        tickets = _wait(
            trainer.send_to(rank, WeightSender.offer, specs, settings, self._sender_for(rank) == rank)
            for rank in range(trainer.size)
        )
        ends = engines.size + 1
        accepting = [
            engines.send_to(n, WeightReceiver.accept, specs, settings, tickets[self._sender_for(n)], n + 1, ends)
            for n in range(engines.size)
        ]
        joining = [trainer.send_to(rank, WeightSender.join, tickets[rank], ends) for rank in range(trainer.size)]
        self._accepted = _wait(accepting + joining)

    def run(self, version: int) -> None:
        engines, lag = self._engines, self._channel.lag
        for number in range(self._buckets + lag):
            sending = self._trainer.send(WeightSender.send, number) if number < self._buckets else []
            receiving = engines.send(WeightReceiver.receive, number - lag) if number >= lag else []
            replies = _wait(sending + receiving)
            if sending:
                checksums = replies
            if receiving:
                self._received(number - lag)
        _wait(
            engines.send_to(n, WeightReceiver.verify, checksums[self._sender_for(n)], version)
            for n in range(engines.size)
        )

    def _received(self, number: int) -> None:
        """Every engine has this bucket."""

    def _sender_for(self, engine: int) -> int:
        return engine if self._channel.every_rank_sends else 0


def _wait(calls: Iterable[RemoteCall]) -> list[Any]:
    return wait(list(calls), "the weight sync")


PROBE_TOKENS = 128


def make_probe(learner: Learner, prompt: Ids) -> Callable[[], Turn]:
    """The end of a real prompt: rounding is larger on random tokens."""
    tokens = prompt[-PROBE_TOKENS:] if len(prompt) > 8 else tuple(range(100, 132))
    turn = Turn(tokens[:1], tokens[1:], (), (), "stop")
    return lambda: replace(turn, logprobs=tuple(learner.score([turn], HeadOutputs(temperature=1)).logprob.tolist()))


class StagedTransfer(BucketTransfer):
    """To servers that we started. Each bucket is loaded as soon as all their devices have it."""

    def __init__(
        self,
        trainer: WorkerGroup[WeightSender],
        servers: WorkerGroup[StagingReceiver],
        settings: TransferSettings,
        probe: Callable[[], Turn],
    ) -> None:
        super().__init__(trainer, servers, replace(settings, whole=True))
        self._servers = servers
        self._probe = probe

    def run(self, version: int) -> None:
        super().run(version)
        self._servers.call(StagingReceiver.expect, self._probe())

    def _received(self, number: int) -> None:
        servers = self._servers
        _wait(
            servers.send_to(n, StagingReceiver.load, number, self._accepted[n : n + servers.span])
            for n in servers.leaders
        )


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
