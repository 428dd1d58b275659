"""The driver's part in moving the weights. It connects the workers, starts each sync, and judges how that ended."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from treadle.errors import RunError, WorkerLost
from treadle.records import Turn
from treadle.runtime.waiting import RemoteCall, wait
from treadle.runtime.workers import WorkerGroup
from treadle.system.imports import pickled_once
from treadle.weight_sync.channels import CHANNELS, Receipt, TransferSettings
from treadle.weight_sync.receiver import StagingReceiver, WeightReceiver
from treadle.weight_sync.sender import WeightSender

log = logging.getLogger(__name__)


class BucketTransfer:
    """The workers pass the buckets among themselves, so the driver's calls do not grow with the model."""

    def __init__(
        self, trainer: WorkerGroup[WeightSender], engines: WorkerGroup[WeightReceiver], settings: TransferSettings
    ) -> None:
        self._trainer = trainer
        self._engines = engines
        self._current = False  # Whether every engine is known to hold what the trainer last sent.
        self.sent = 0  # The bytes that reached each engine in the last sync.
        (specs,) = _wait([trainer.send_to(0, WeightSender.specs, not settings.adapters)])
        settings = self._settings = settings.fitted(specs)
        senders = [n if CHANNELS[settings.channel].every_rank_sends else 0 for n in range(engines.size)]
        tickets = _wait(
            trainer.send_to(rank, WeightSender.offer, settings, senders.count(rank)) for rank in range(trainer.size)
        )
        ends, specs = engines.size + 1, pickled_once(specs)
        accepting = [
            engines.send_to(n, WeightReceiver.accept, specs, settings, tickets[sender], n + 1, ends)
            for n, sender in enumerate(senders)
        ]
        joining = [trainer.send_to(rank, WeightSender.join, tickets[rank], ends) for rank in range(trainer.size)]
        self._accepted = _wait(accepting + joining)

    def run(self, version: int) -> None:
        partial, self._current, self.sent = self._current and self._settings.delta, False, 0
        doubt = self._move(everything=not partial)
        if doubt and partial:
            log.warning(f"After a delta sync, {doubt}. All the weights are sent again.")
            doubt = self._move(everything=True)
        if doubt:
            raise RunError(f"After the sync, {doubt}.")
        self._together(self._engines.send(WeightReceiver.commit, version))
        self._current = True

    def _move(self, everything: bool) -> str | None:
        """Returns what does not match, if anything."""
        engines = self._engines
        receipts = self._together(
            self._trainer.send(WeightSender.send, everything) + engines.send(WeightReceiver.receive)
        )
        self.sent += receipts[0].sent
        received = receipts[self._trainer.size :]
        for leader in engines.leaders:
            replica = received[leader : leader + engines.span]
            shares = sum(it.share for it in replica)
            for rank, receipt in enumerate(replica, leader):
                if receipt.wrong:
                    return f"the engine's {receipt.wrong} does not match the trainer's checksum"
                if (receipt.missing - shares) % 2**64:
                    return f"the weights of {engines.role} rank {rank} do not match the trainer's checksum"
        return None

    def _together(self, calls: Sequence[RemoteCall]) -> list[Receipt]:
        """For calls in which the workers wait for each other."""
        try:
            receipts = _wait(calls)
        except WorkerLost as error:
            if {role for role, _ in error.lost} != {self._engines.role}:
                raise
            raise _after_the_others(error, calls) from None
        if broken := {(call.role, call.rank): it.broken for call, it in zip(calls, receipts, strict=True) if it.broken}:
            (role, rank), reason = next(iter(broken.items()))
            raise WorkerLost(f"{role} rank {rank} was cut off during the weight sync. {reason}", set(broken))
        return receipts


def _after_the_others(error: WorkerLost, calls: Sequence[RemoteCall]) -> WorkerLost:
    """The lost engines' links close, so the other workers give the sync up. Those that do need not be replaced."""
    others = {call.reply: (call.role, call.rank) for call in calls if (call.role, call.rank) not in error.lost}
    for call in calls:
        if call.reply not in others:
            call.process.kill()  # It may only be frozen.
    stuck = futures.wait(others, max(call.silence for call in calls)).not_done
    return WorkerLost(str(error), error.lost, {others[reply] for reply in stuck})


def _wait(calls: Iterable[RemoteCall]) -> list[Any]:
    return wait(list(calls), "the weight sync")


class StagedTransfer(BucketTransfer):
    """To servers that we started."""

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
        span, timeout = servers.span, settings.timeout
        leaders = _wait(
            servers.send_to(n, StagingReceiver.lead, self._accepted[n : n + span], timeout) for n in servers.leaders
        )
        followers = (n for n in range(servers.size) if n % span)
        _wait(servers.send_to(n, StagingReceiver.follow, leaders[n // span], timeout) for n in followers)

    def run(self, version: int) -> None:
        super().run(version)
        _wait(self._servers.send_to_each(self._servers.leaders, StagingReceiver.expect, self._probe()))
