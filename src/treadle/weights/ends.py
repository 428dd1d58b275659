"""The two ends of a sync. The sender casts and then checksums. The receiver checksums what its model then holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.devices.accelerator import half_the_cores, synchronize
from treadle.errors import RunError
from treadle.weights.buckets import Spec, checksum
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
        self._buckets = route.cut(specs)
        self._channel = CHANNELS[route.channel](route, self.device) if sends else None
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


class Receiving(ABC):
    """What a worker inherits to receive weights."""

    device: torch.device
    verified: int | None = None  # The version that it is known to hold.

    @abstractmethod
    def targets(self) -> Mapping[str, Tensor]:
        """The model's own tensors, or views of them. The sender must offer exactly these."""

    def accept(self, specs: Sequence[Spec], route: Route, ticket: Any, rank: int, ends: int) -> Any:
        targets = self.targets()
        check_names(specs, {name: tuple(target.shape) for name, target in targets.items()})
        buckets = route.cut(specs)
        self._channel = CHANNELS[route.channel](route, self.device)
        self._channel.join(ticket, rank, ends)
        self._copies = [
            [(piece, piece.of(targets[piece.spec.name]), piece.inside(self._channel.buffer(n))) for piece in pieces]
            for n, pieces in enumerate(buckets)
        ]

    @torch.no_grad()
    @half_the_cores()
    def receive(self, number: int) -> None:
        copies, self.verified = self._copies[number], None
        self._channel.receive(number, copies[-1][0].end)
        for _, target, place in copies:
            target.copy_(place)
        synchronize(self.device)  # Once this returns, the sender may fill the buffer again.

    def checksums(self) -> list[Tensor]:
        return [checksum(target.to(piece.spec.dtype)) for bucket in self._copies for piece, target, _ in bucket]

    def verify(self, expected: Sequence[int], version: int) -> None:
        pieces = [piece for bucket in self._copies for piece, _, _ in bucket]
        for piece, ours, theirs in zip(pieces, torch.stack(self.checksums()).tolist(), expected, strict=True):
            if ours != theirs:
                raise RunError(f"After the sync, the engine's {piece.spec.name} does not match the trainer's checksum.")
        self.verified = version


def check_names(specs: Sequence[Spec], wanted: Mapping[str, tuple[int, ...]]) -> None:
    offered = {spec.name: spec.shape for spec in specs}
    for name in sorted(offered.keys() | wanted.keys()):
        if name not in wanted:
            raise RunError(f"The trainer offers the tensor {name}, which the engine does not have.")
        if name not in offered:
            raise RunError(f"The engine needs the tensor {name}, which the trainer does not offer.")
        if offered[name] != wanted[name]:
            raise RunError(f"The tensor {name} is {offered[name]} in the trainer and {wanted[name]} in the engine.")
