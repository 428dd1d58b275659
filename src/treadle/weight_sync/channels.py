"""Named tensors cut into checksummed buckets of a fixed size, and the ways that a bucket can travel.

Each channel has a sending end, and receiving ends made from the sender's ticket.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.device import make_room, synchronize
from treadle.accelerator.transfers import shareable
from treadle.errors import InputError, RunError
from treadle.runtime.process_groups import connect, host_store, reach_store

ALIGNMENT = 64
_WORDS = 1024  # In one block of a checksum.


@dataclass(frozen=True)
class Spec:
    name: str  # As in the checkpoint.
    shape: tuple[int, ...]
    dtype: torch.dtype  # On the wire.


@dataclass(frozen=True)
class Piece:
    """Some rows of a tensor, at some offset in a bucket."""

    spec: Spec
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + (self.stop - self.start) * _row_bytes(self.spec)

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.ndim and self.stop - self.start == len(tensor):
            return tensor
        return torch.atleast_1d(tensor)[self.start : self.stop]

    def inside(self, bucket: Tensor) -> Tensor:
        return bucket[self.offset : self.end].view(self.spec.dtype).view(self.stop - self.start, *self.spec.shape[1:])


def _row_bytes(spec: Spec) -> int:
    return math.prod(spec.shape[1:]) * spec.dtype.itemsize


def cut(specs: Iterable[Spec], size: int, whole: bool = False) -> list[list[Piece]]:
    """The pieces in each bucket of `size` bytes. Sender and receiver both work this out.

    With `whole` no tensor is divided, and one that is larger than `size` has a bucket to itself.
    """
    buckets: list[list[Piece]] = [[]]
    used = 0
    for spec in specs:
        row = _row_bytes(spec)
        if row > size and not whole:
            raise InputError(f"sync.bucket_mb is too small: one row of {spec.name} takes {row / 2**20:.2f} MB.")
        start, rows = 0, spec.shape[0] if spec.shape else 1
        while start < rows:
            if size - used < (row * rows if whole else row) and buckets[-1]:
                buckets.append([])
                used = 0
            stop = rows if whole else min(rows, start + max(size - used, 0) // max(row, 1))
            piece = Piece(spec, start, stop, used)
            buckets[-1].append(piece)
            start, used = piece.stop, -(-piece.end // ALIGNMENT) * ALIGNMENT
    return buckets


def checksum(tensor: Tensor) -> Tensor:
    """An int64 of the exact bits, made on the tensor's device. Any changed word, or blocks out of place, changes it."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // (8 * _WORDS) * (8 * _WORDS)
    sums = torch.cat([data[:whole].view(torch.int64).view(-1, _WORDS).sum(1), data[whole:].long()])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum()


@dataclass(frozen=True)
class TransferSettings:
    channel: str  # A key of `CHANNELS`.
    bucket_bytes: int
    folder: Path  # For the disk channel.
    timeout: float
    whole: bool = False  # Whether the receiver takes only whole tensors.
    room: int | None = None

    def fitted(self, specs: Sequence[Spec]) -> "TransferSettings":
        """These settings with the buffer size that a bucket really needs: aligned, and no more than the model."""
        size = max(bucket[-1].end for bucket in self.cut(specs))
        return replace(self, room=-(-size // ALIGNMENT) * ALIGNMENT)

    def cut(self, specs: Sequence[Spec]) -> list[list[Piece]]:
        return cut(specs, self.bucket_bytes, self.whole)


class Channel:
    """One end of a transport. Buckets are numbered from 0 in each sync."""

    lag = 1  # Bucket n is received while bucket n + lag is sent. So with a lag, there are two buffers.
    every_rank_sends = False  # To the engine on its own device. Otherwise rank 0 sends to all.

    def __init__(self, route: TransferSettings, device: torch.device) -> None:
        self._size = route.room or route.bucket_bytes
        self._folder = route.folder
        self._timeout = timedelta(seconds=route.timeout)
        self._device = device
        self._buffers = torch.empty(0, dtype=torch.uint8)  # [buffers, size]

    def offer(self) -> Any:
        """On the sender: make the buffers, and return the ticket."""
        self._allocate()

    def join(self, ticket: Any, rank: int, ranks: int) -> None:
        """On all ends at once. The sender is rank 0."""
        if rank:
            self._allocate()

    def buffer(self, number: int) -> Tensor:
        return self._buffers[number % len(self._buffers)]

    def send(self, number: int, length: int) -> None:
        """Send the first `length` bytes of the bucket's buffer."""

    def receive(self, number: int, length: int) -> None:
        """Receive those bytes into this end's buffer."""

    def _allocate(self) -> None:
        self._buffers = torch.empty(1, self._size, dtype=torch.uint8, device=self._device)


class Shared(Channel):
    """Between two processes on one device: CUDA IPC, or a file in memory that both map."""

    every_rank_sends = True

    def offer(self) -> Any:
        if self._device.type == "cuda":
            self._buffers = shareable(2, self._size, device=self._device)
            return reduce_tensor(self._buffers)
        # A container's /dev/shm is often tiny, and writing past its end would kill the process.
        roomy = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 4 * self._size
        descriptor, path = tempfile.mkstemp(prefix="treadle-", dir="/dev/shm" if roomy else None)
        os.close(descriptor)
        self._map(path)
        return path

    def join(self, ticket: Any, rank: int, ranks: int) -> None:
        if rank and self._device.type == "cuda":
            rebuild, arguments = ticket
            self._buffers = rebuild(*arguments)
        elif rank:
            self._map(ticket)
            Path(ticket).unlink()  # The memory now lasts exactly as long as the two processes.

    def send(self, number: int, length: int) -> None:
        synchronize(self._device)

    def _map(self, path: str) -> None:
        self._buffers = torch.from_file(path, shared=True, size=2 * self._size, dtype=torch.uint8).view(2, -1)


class Broadcast(Channel):
    """From the trainer's rank 0 to engines on other devices, over a group of their own."""

    lag = 0

    def offer(self) -> Any:
        super().offer()
        self._store = host_store(os.environ["TREADLE_HOST"], self._timeout)
        return self._store.host, self._store.port

    def join(self, ticket: Any, rank: int, ranks: int) -> None:
        super().join(ticket, rank, ranks)
        make_room(self._device)
        host, port = ticket
        self._group = connect(reach_store(host, port, self._timeout), rank, ranks, self._device, self._timeout)

    def send(self, number: int, length: int) -> None:
        self._group.broadcast(self.buffer(number)[:length], 0).wait()

    receive = send


class Disk(Channel):
    """Through two files in a folder that every node sees."""

    def send(self, number: int, length: int) -> None:
        self._folder.mkdir(exist_ok=True)
        # Opened anew on both sides, which is what makes a network file system show the new bytes.
        self._path(number).write_bytes(self.buffer(number)[:length].numpy(force=True).data)

    def receive(self, number: int, length: int) -> None:
        try:
            with self._path(number).open("rb") as file:
                file.readinto(self.buffer(number)[:length].numpy().data)
        except FileNotFoundError:
            raise RunError(f"This node does not see {self._folder}, which sync.transport: disk needs.") from None

    def _allocate(self) -> None:
        self._buffers = torch.empty(1, self._size, dtype=torch.uint8)

    def _path(self, number: int) -> Path:
        return self._folder / f"bucket-{number % 2}"


CHANNELS: dict[str, type[Channel]] = {"shared": Shared, "broadcast": Broadcast, "disk": Disk}
