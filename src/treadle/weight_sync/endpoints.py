"""The two ends of a sync. The sender casts and then checksums. The receiver checksums what its model then holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.accelerator.device import half_the_cores, synchronize
from treadle.errors import RunError
from treadle.records import Turn
from treadle.weight_sync.channels import CHANNELS, Piece, Spec, TransferSettings, checksum


class WeightSender(ABC):
    """What a worker inherits to send weights. Every rank gets every call."""

    device: torch.device

    @abstractmethod
    def specs(self) -> list[Spec]: ...

    @abstractmethod
    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `specs` in order, made one at a time, in any float type."""

    def offer(self, specs: Sequence[Spec], settings: TransferSettings, sends: bool) -> Any:
        """A rank that does not send still helps to gather each tensor."""
        self._buckets = settings.cut(specs)
        self._channel = CHANNELS[settings.channel](settings, self.device) if sends else None
        self._places: dict[int, list[Tensor]] = {}  # Of each bucket's pieces, in its buffer.
        return self._channel.offer() if self._channel else None

    def join(self, ticket: Any, ends: int) -> None:
        if self._channel:
            self._channel.join(ticket, 0, ends)

    @torch.no_grad()
    @half_the_cores()
    def send(self, number: int) -> list[int]:
        """With the last bucket, returns the checksum of every piece."""
        if number == 0:
            self._tensors, self._sums = self.stream(), list[Tensor]()
        pieces, channel = self._buckets[number], self._channel
        if channel and number not in self._places:
            self._places[number] = [piece.inside(channel.buffer(number)) for piece in pieces]
        for index, piece in enumerate(pieces):
            if piece.start == 0:
                name, self._tensor = next(self._tensors)
                assert name == piece.spec.name
            if channel:
                self._sums.append(checksum(self._places[number][index].copy_(piece.of(self._tensor))))
        if channel:
            channel.send(number, pieces[-1].end)
        if number + 1 < len(self._buckets):
            return []
        del self._tensors, self._tensor
        return torch.stack(self._sums).tolist() if self._sums else []


@dataclass(frozen=True)
class WeightSlice:
    """The box of a tensor that a receiver holds, if it holds any."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()
    view: Tensor | None = None

    @classmethod
    def whole(cls, tensor: Tensor) -> "WeightSlice":
        return cls(tuple(tensor.shape), (0,) * tensor.ndim, tensor)

    def overlap(self, piece: Piece, received: Tensor) -> tuple[Tensor, Tensor] | None:
        """Of the view, and of a piece's rows."""
        if self.view is None or not self.shape:
            return None if self.view is None else (piece.of(self.view), received)
        top, *starts = self.offsets
        first, end = max(top, piece.start), min(top + len(self.view), piece.stop)
        across = (slice(start, start + size) for start, size in zip(starts, self.view.shape[1:], strict=True))
        return (
            (self.view[first - top : end - top], received[first - piece.start : end - piece.start, *across])
            if first < end
            else None
        )


class WeightReceiver(ABC):
    """What a worker inherits to receive weights."""

    device: torch.device
    verified: int | None = None  # The version that it is known to hold.
    reuses_targets = False  # Whether each bucket takes the place of the one before.

    @abstractmethod
    def targets(self) -> Mapping[str, WeightSlice]:
        """Views of the model's own tensors. The sender must offer exactly these."""

    def accept(self, specs: Sequence[Spec], settings: TransferSettings, ticket: Any, rank: int, ends: int) -> Any:
        targets = self.targets()
        check_names(specs, {name: target.shape for name, target in targets.items()})
        self._channel = CHANNELS[settings.channel](settings, self.device)
        self._channel.join(ticket, rank, ends)
        self._copies = [
            [self._copy(it, it.inside(self._channel.buffer(n)), targets[it.spec.name]) for it in pieces]
            for n, pieces in enumerate(settings.cut(specs))
        ]

    @staticmethod
    def _copy(
        piece: Piece, received: Tensor, target: WeightSlice
    ) -> tuple[Piece, Tensor, tuple[Tensor, Tensor] | None]:
        return piece, received, target.overlap(piece, received)

    @torch.no_grad()
    @half_the_cores()
    def receive(self, number: int) -> None:
        copies, self.verified = self._copies[number], None
        self._channel.receive(number, copies[-1][0].end)
        self._arrived: dict[Piece, Tensor] = self._arrived if number else {}
        for piece, received, overlap in copies:
            if overlap:
                overlap[0].copy_(overlap[1])
            if self.reuses_targets or not overlap or overlap[0].shape != received.shape:
                self._arrived[piece] = checksum(received)  # There will be no whole copy of it to check afterwards.
        synchronize(self.device)  # Once this returns, the sender may fill the buffer again.

    def verify(self, expected: Sequence[int], version: int) -> None:
        copies = [copy for bucket in self._copies for copy in bucket]
        sums = [
            checksum(overlap[0].to(piece.spec.dtype))
            if overlap and piece not in self._arrived
            else self._arrived[piece]
            for piece, _, overlap in copies
        ]
        for (piece, _, _), ours, theirs in zip(copies, torch.stack(sums).tolist(), expected, strict=True):
            if ours != theirs:
                raise RunError(f"After the sync, the engine's {piece.spec.name} does not match the trainer's checksum.")
        self.verified = version


class StagingReceiver(WeightReceiver):
    """A receiver that only stages each bucket, for a server in another process to load."""

    reuses_targets = True

    @abstractmethod
    async def load(self, number: int, tickets: Sequence[dict[str, Any]]) -> None:
        """Once every device of the server has received the bucket. `tickets` are what their `accept` returned."""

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
