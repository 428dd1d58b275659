"""The engine's end of a sync. It checksums what it then holds, and that counts as a version only once all is well."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.accelerator.device import half_the_cores, synchronize
from treadle.errors import RunError
from treadle.records import Turn
from treadle.runtime.host import compute
from treadle.system.sockets import Endpoint
from treadle.weight_sync.buckets import Piece, Spec, WeightSlice, checksum
from treadle.weight_sync.channels import CHANNELS, Channel, Receipt, TransferSettings
from treadle.weight_sync.delta import Positions, decode
from treadle.weight_sync.links import BrokenOff, Links


class WeightReceiver(ABC):
    """What a worker inherits to receive weights."""

    device: torch.device
    verified: int | None = None  # The version that it is known to hold.
    reuses_targets = False  # Whether each bucket takes the place of the one before.
    _channel: Channel | None = None

    @abstractmethod
    def targets(self, specs: Sequence[Spec], settings: TransferSettings) -> Mapping[str, WeightSlice]:
        """Views of where the tensors go. The sender must offer exactly these."""

    async def arrived(self, number: int) -> None:  # noqa: B027
        """After each bucket of whole pieces."""

    async def install(self) -> None:  # noqa: B027
        """After the checksums have agreed, for targets that are not the model's own tensors."""

    def accept(self, specs: Sequence[Spec], settings: TransferSettings, ticket: Any, rank: int, ends: int) -> Any:
        self._hang_up()
        self._targets, self._positions = self.targets(specs, settings), Positions(specs)
        check_names(specs, {name: target.shape for name, target in self._targets.items()})
        self._buckets = settings.cut(specs)
        self._expected: dict[int, list[int]] = {}  # The sender's checksum of each piece, by bucket.
        self._passing: dict[Piece, Tensor] = {}  # Ours, of the pieces that no target keeps whole.
        self._channel, self._sender = CHANNELS[settings.channel](settings, self.device), Links(settings.timeout)
        self._sender.reach(ticket[1])
        self._channel.join(ticket[0], rank, ends)

    async def receive(self) -> Receipt:
        """One whole sync."""
        self.verified = None
        with self._unless_broken_off() as broken:
            while "end" not in (header := await compute(self._receive_bucket)):
                if "sums" in header:
                    await self.arrived(header["number"])
            return await compute(self._check, header["end"])
        return Receipt(broken=broken[0])

    async def commit(self, version: int) -> Receipt:
        """Once the receipts of all the receivers have shown that they hold what was sent."""
        with self._unless_broken_off() as broken:
            await self.install()
            self.verified = version
            return Receipt()
        return Receipt(broken=broken[0])

    @contextlib.contextmanager
    def _unless_broken_off(self) -> Iterator[list[str]]:
        """That is not raised, since it would hide the error of the worker that caused it."""
        reasons: list[str] = []
        try:
            yield reasons
        except BaseException as error:
            self._hang_up()
            if not isinstance(error, BrokenOff):
                raise
            reasons.append(str(error))

    def _hang_up(self) -> None:
        if self._channel:
            self._sender.close()
            self._channel.close()
            self._channel = None

    @torch.no_grad()
    @half_the_cores()
    def _receive_bucket(self) -> dict[str, Any]:
        assert self._channel is not None
        (header,) = self._sender.hear()
        if "end" in header:
            return header
        number, length = header["number"], header["length"]
        self._channel.receive(number, length)
        data = self._channel.buffer(number)[:length]
        if "changes" in header:
            self._positions.apply(decode(data.to(self.device), **header["changes"]), self._targets)
        else:
            self._expected[number] = header["sums"]
            for piece in self._buckets[number]:
                self._place(piece, piece.inside(data))
        synchronize(self.device)
        self._sender.tell()  # It may now fill the buffer again.
        return header

    def _place(self, piece: Piece, received: Tensor) -> None:
        overlap = self._targets[piece.spec.name].overlap(piece, received)
        if overlap:
            overlap[0].copy_(overlap[1])
        if self.reuses_targets or not overlap or overlap[0].shape != received.shape:
            self._passing[piece] = checksum(received).to(self.device)

    @torch.no_grad()
    def _check(self, whole: int | None) -> Receipt:
        """After changes, against the checksum of the `whole`. Otherwise piece by piece, those of earlier syncs too."""
        if whole is not None:
            divided = {name: target for name, target in self._targets.items() if target.divided}
            others = {name: target for name, target in self._targets.items() if not target.divided}
            missing = whole - self._positions.checksum_of(others, self.device)
            return Receipt(missing=missing, share=self._positions.checksum_of(divided, self.device))
        pieces = [piece for bucket in self._buckets for piece in bucket]
        sums = torch.stack([self._checksum(piece) for piece in pieces]).tolist()
        expected = (it for number in range(len(self._buckets)) for it in self._expected[number])
        wrong = (piece.spec.name for piece, ours, theirs in zip(pieces, sums, expected, strict=True) if ours != theirs)
        return Receipt(wrong=next(wrong, ""))

    def _checksum(self, piece: Piece) -> Tensor:
        if piece in self._passing:
            return self._passing[piece]
        return checksum(self._targets[piece.spec.name].rows(piece).to(self.device, piece.spec.dtype))


class StagingReceiver(WeightReceiver):
    """A receiver that stages each bucket, for a server in another process to load. A server has one on each device."""

    _peers: Links | None = None

    def lead(self, tickets: Sequence[dict[str, Any]], timeout: float) -> Endpoint:
        """On the first of a server's devices. `tickets` are what `accept` returned on each."""
        self._tickets, self._peers = tickets, Links(timeout)
        return self._peers.listen(os.environ.get("TREADLE_HOST", "127.0.0.1"), len(tickets) - 1)

    def follow(self, leader: Endpoint, timeout: float) -> None:
        self._tickets, self._peers = (), Links(timeout)
        self._peers.reach(leader)

    async def hand_over(self, number: int) -> None:
        """The server loads the bucket once all its devices have staged it. Until then, none stages the next."""
        assert self._peers is not None
        if self._tickets:
            await compute(self._peers.hear)
            await self.load(number, self._tickets)
            await compute(self._peers.tell)
        else:
            await compute(self._peers.tell)
            await compute(self._peers.hear)

    def _hang_up(self) -> None:
        if self._peers:
            self._peers.close()
        super()._hang_up()

    @abstractmethod
    async def load(self, number: int, tickets: Sequence[dict[str, Any]]) -> None: ...

    @abstractmethod
    async def reload(self, folder: Path, version: int) -> None:
        """Have the server load a whole Hugging Face folder instead."""

    @abstractmethod
    def expect(self, probe: Turn) -> None:
        """Tokens with the trainer's log-probabilities at a temperature of 1, which the server must reproduce."""


def check_names(specs: Sequence[Spec], wanted: Mapping[str, tuple[int, ...]]) -> None:
    offered = {spec.name: spec.shape for spec in specs}
    for name in sorted(offered.keys() | wanted.keys()):
        if name not in wanted:
            raise RunError(f"The trainer offers the tensor {name}, which the engine does not have.")
        if name not in offered:
            raise RunError(f"The engine needs the tensor {name}, which the trainer does not offer.")
        if offered[name] != wanted[name]:
            raise RunError(f"The tensor {name} is {offered[name]} in the trainer and {wanted[name]} in the engine.")
