"""Named tensors cut into checksummed buckets of a fixed size, and the ways that a bucket can travel.

Each channel has a sending end, and receiving ends made from the sender's ticket.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.device import make_room, synchronize, tile_elements
from treadle.accelerator.transfers import shareable
from treadle.config.roles import LoraConfig
from treadle.errors import InputError, RunError, summary
from treadle.runtime.process_groups import connect, host_store, reach_store
from treadle.weight_sync.links import BrokenOff

ALIGNMENT = 64
_WORDS = 1024  # In one block of a checksum.


@dataclass(frozen=True)
class Spec:
    name: str  # As in the checkpoint.
    shape: tuple[int, ...]
    dtype: torch.dtype  # On the wire.
    adapter: bool = False  # Adapters have buckets of their own.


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


@dataclass(frozen=True)
class WeightSlice:
    """The box of a tensor that a worker holds, if it holds any."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()
    view: Tensor | None = None
    divided: bool = False  # Whether the ranks of a replica each hold other elements. Otherwise each holds all.

    @classmethod
    def whole(cls, tensor: Tensor) -> "WeightSlice":
        return cls(tuple(tensor.shape), (0,) * tensor.ndim, tensor)

    def rows(self, piece: Piece) -> Tensor:
        """Those that it has of a piece's."""
        assert self.view is not None
        top = self.offsets[0] if self.shape else 0
        return torch.atleast_1d(self.view)[max(piece.start - top, 0) : max(piece.stop - top, 0)]

    def overlap(self, piece: Piece, received: Tensor) -> tuple[Tensor, Tensor] | None:
        """Of the view, and of a piece's rows."""
        if self.view is None or not len(ours := self.rows(piece)):
            return None
        top, *others = self.offsets or (0,)
        starts = zip((max(top - piece.start, 0), *others), ours.shape, strict=True)
        return ours, received[tuple(slice(start, start + size) for start, size in starts)]

    def tiles(self, device: torch.device) -> Iterator["WeightSlice"]:
        """Runs of its rows that are small enough for temporaries on that device. A scalar becomes one row."""
        if self.view is None or not self.view.numel():
            return
        view, (top, *others) = torch.atleast_1d(self.view), self.offsets or (0,)
        rows = max(tile_elements(device) // 4 // view[0].numel(), 1)
        for start in range(0, len(view), rows):
            yield WeightSlice(self.shape or (1,), (top + start, *others), view[start : start + rows])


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
            full = size - used < (row * rows if whole else row)
            if buckets[-1] and (full or spec.adapter != buckets[-1][0].spec.adapter):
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
    delta: bool = False  # Whether a sync may leave out what the receivers already hold.
    adapters: LoraConfig | None = None  # With `delta`: they travel apart from their base, and the receivers merge them.

    @property
    def size(self) -> int:
        """Of a buffer."""
        return self.room or self.bucket_bytes

    def fitted(self, specs: Sequence[Spec]) -> "TransferSettings":
        """These settings with the buffer size that a bucket really needs: aligned, and no more than the model."""
        size = max(bucket[-1].end for bucket in self.cut(specs))
        return replace(self, room=-(-size // ALIGNMENT) * ALIGNMENT)

    def cut(self, specs: Sequence[Spec]) -> list[list[Piece]]:
        return cut(specs, self.bucket_bytes, self.whole)


@dataclass(frozen=True)
class Receipt:
    """How a worker's part in a sync ended."""

    sent: int = 0  # Bytes.
    broken: str = ""  # Why it was given up.
    wrong: str = ""  # A tensor that does not match its checksum.
    missing: int = 0  # After a sync of changes: what the checksum of the whole lacks without the divided tensors,
    share: int = 0  # and this rank's part of that.


class Channel:
    """One end of a transport. A bucket is on its way, or being read, while the next is filled."""

    every_rank_sends = False  # To the engine on its own device. Otherwise rank 0 sends to all.

    def __init__(self, route: TransferSettings, device: torch.device) -> None:
        self._size = route.size
        self._folder = route.folder
        self._timeout = timedelta(seconds=route.timeout)
        self._device = device
        self._buffers = torch.empty(0, dtype=torch.uint8)  # [buffers, size]

    @property
    def host(self) -> str:
        """Where the receivers reach this process."""
        return "127.0.0.1" if self.every_rank_sends else os.environ.get("TREADLE_HOST", "127.0.0.1")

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
        """Start to send the first `length` bytes of the bucket's buffer."""

    def receive(self, number: int, length: int) -> None:
        """Receive those bytes into this end's buffer."""

    def finish(self) -> None:
        """Wait for what is being sent."""

    def close(self) -> None:
        """In the middle of a sync, if need be."""

    def _allocate(self, buffers: int = 1) -> None:
        self._buffers = torch.empty(buffers, self._size, dtype=torch.uint8, device=self._device)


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

    _group: Any = None
    _sending: Any = None

    def offer(self) -> Any:
        self._allocate(2)
        self._store = host_store(self.host, self._timeout)
        return self._store.host, self._store.port

    def join(self, ticket: Any, rank: int, ranks: int) -> None:
        super().join(ticket, rank, ranks)
        make_room(self._device)
        host, port = ticket
        self._group = connect(reach_store(host, port, self._timeout), rank, ranks, self._device, self._timeout)

    def send(self, number: int, length: int) -> None:
        self.finish()
        self._sending = self._group.broadcast(self.buffer(number)[:length], 0)

    def receive(self, number: int, length: int) -> None:
        self.send(number, length)
        self.finish()

    def finish(self) -> None:
        try:
            if self._sending:
                self._sending.wait()
        except RuntimeError as error:
            raise BrokenOff(summary(error)) from None
        finally:
            self._sending = None

    def close(self) -> None:
        if self._group:
            self._group.abort()
        self._group = self._sending = None  # That closes its sockets, which frees the ends that still wait.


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

    def _allocate(self, buffers: int = 1) -> None:
        self._buffers = torch.empty(buffers, self._size, dtype=torch.uint8)

    def _path(self, number: int) -> Path:
        return self._folder / f"bucket-{number % 2}"


CHANNELS: dict[str, type[Channel]] = {"shared": Shared, "broadcast": Broadcast, "disk": Disk}
