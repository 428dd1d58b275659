"""The ways that a bucket can travel. Each channel has a sending end, and receiving ends made from its ticket."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.device import make_room, synchronize
from treadle.accelerator.transfers import shareable
from treadle.config.roles import LoraConfig
from treadle.errors import RunError, summary
from treadle.runtime.process_groups import connect, host_store, reach_store
from treadle.weight_sync.buckets import ALIGNMENT, Piece, Spec, cut
from treadle.weight_sync.links import BrokenOff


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
