"""The two ends of a sync. The sender casts and then checksums. The receiver checksums what its model then holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.devices.accelerator import synchronize
from treadle.errors import RunError
from treadle.weights.buckets import Piece, Spec, checksum, cut
from treadle.weights.channels import CHANNELS, Route


class Sending(ABC):
    """What a worker inherits to send weights. Every rank gets every call."""

    device: torch.device

    @abstractmethod
    def specs(self) -> list[Spec]: ...

    @abstractmethod
    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `specs` in order, made one at a time, in any float type."""

    def offer(self, specs: Sequence[Spec], route: Route, sends: bool) -> Any:
        """A rank that does not send still helps to gather each tensor."""
        self._buckets = cut(specs, route.bucket_bytes)
        self._channel = CHANNELS[route.channel](route, self.device) if sends else None
        return self._channel.offer() if self._channel else None

    def join(self, ticket: Any, ends: int) -> None:
        if self._channel:
            self._channel.join(ticket, 0, ends)

    @torch.no_grad()
    def send(self, number: int) -> None:
        if number == 0:
            self._tensors, self._sums = self.stream(), list[Tensor]()
        for piece in (pieces := self._buckets[number]):
            if piece.start == 0:
                name, self._tensor = next(self._tensors)
                assert name == piece.spec.name
            if self._channel:
                self._sums.append(checksum(piece.inside(self._channel.buffer(number)).copy_(piece.of(self._tensor))))
        if self._channel:
            self._channel.send(number, pieces[-1].end)

    def finish(self) -> list[int]:
        """The checksum of each piece."""
        del self._tensors, self._tensor
        return torch.stack(self._sums).tolist() if self._sums else []


class Receiving(ABC):
    """What a worker inherits to receive weights."""

    device: torch.device
    verified: int | None = None  # The version that it is known to hold.

    @abstractmethod
    def targets(self) -> Mapping[str, Tensor]:
        """The model's own tensors, or views of them. The sender must offer exactly these."""

    def accept(self, specs: Sequence[Spec], route: Route, ticket: Any, rank: int, ends: int) -> None:
        targets = self._targets = self.targets()
        offered = {spec.name: spec.shape for spec in specs}
        for name in sorted(offered.keys() | targets.keys()):
            if name not in targets:
                raise RunError(f"The trainer offers the tensor {name}, which the engine does not have.")
            if name not in offered:
                raise RunError(f"The engine needs the tensor {name}, which the trainer does not offer.")
            if offered[name] != (shape := tuple(targets[name].shape)):
                raise RunError(f"The tensor {name} is {offered[name]} in the trainer and {shape} in the engine.")
        self._buckets = cut(specs, route.bucket_bytes)
        self._channel = CHANNELS[route.channel](route, self.device)
        self._channel.join(ticket, rank, ends)

    @torch.no_grad()
    def receive(self, number: int) -> None:
        pieces, self.verified = self._buckets[number], None
        self._channel.receive(number, pieces[-1].end)
        for piece in pieces:
            self._target(piece).copy_(piece.inside(self._channel.buffer(number)))
        synchronize(self.device)  # Once this returns, the sender may fill the buffer again.

    def verify(self, expected: Sequence[int], version: int) -> None:
        pieces = [piece for bucket in self._buckets for piece in bucket]
        found = torch.stack([checksum(self._target(piece).to(piece.spec.dtype)) for piece in pieces]).tolist()
        for piece, ours, theirs in zip(pieces, found, expected, strict=True):
            if ours != theirs:
                raise RunError(f"After the sync, the engine's {piece.spec.name} does not match the trainer's checksum.")
        self.verified = version

    def _target(self, piece: Piece) -> Tensor:
        return piece.of(self._targets[piece.spec.name])
