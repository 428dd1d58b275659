"""The copy of a rank's state that its writer reads. Making it is all that a save costs the training."""

import asyncio
import math
import mmap
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from treadle.accelerator.device import release_memory, synchronize
from treadle.accelerator.transfers import SharedBuffer
from treadle.checkpoint.plugin import open_tensors
from treadle.checkpoint.store import Corrupt
from treadle.checkpoint.tensors import Shape, Shard
from treadle.errors import RunError
from treadle.system.pool import TimedOut, WorkerProcess
from treadle.system.urls import Location

_ALIGNMENT = 64


@dataclass(frozen=True)
class Staged:
    """Where a `Shard` lies in the staging buffer."""

    name: str
    shape: Shape
    offsets: Shape
    sizes: Shape
    dtype: torch.dtype
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class WriteJob:
    folder: Location  # It is used once, so it also names this save's process group.
    staged: list[Staged]
    seconds: float
    rank: int
    size: int
    storage: bytes | None


class CheckpointBuffer:
    """One buffer, used for every save."""

    def __init__(self, shards: Sequence[Shard], early: bool = False) -> None:
        """A new page costs many times more than a copy into it. If it is `early`, a thread touches them meanwhile."""
        self.staged: list[Staged] = []
        end = 0
        for shard in shards:
            start = end + -end % _ALIGNMENT
            sizes = tuple(shard.tensor.shape)
            self.staged.append(Staged(shard.name, shard.shape, shard.offsets, sizes, shard.tensor.dtype, start))
            end = self.staged[-1].end
        self._device = shards[0].tensor.device
        self.buffer = SharedBuffer(end, self._device, lazy=early)
        self._places = [self.buffer.bytes[it.start : it.end].view(it.dtype).view(it.sizes) for it in self.staged]
        pages = self.buffer.bytes.numpy()[:: mmap.PAGESIZE] if early else np.empty(0)
        self._touching = threading.Thread(target=np.copyto, args=(pages, 0), name="treadle-pages", daemon=True)
        self._touching.start()

    @torch.no_grad()
    def copy(self, shards: Sequence[Shard]) -> None:
        self._touching.join()
        for place, shard in zip(self._places, shards, strict=True):
            place.copy_(shard.tensor, non_blocking=True)
        synchronize(self._device)


class CheckpointSaver(ABC):
    """What a trainer rank inherits to have checkpoints. Every rank gets every call. `protocols.State` explains them."""

    _staging: CheckpointBuffer | None = None
    _writer: WorkerProcess | None = None
    place = (0, 1)  # This rank, and how many there are.

    @abstractmethod
    def shards(self) -> list[Shard]:
        """This rank's part of all that training changes. It is the same list of names each time."""

    @abstractmethod
    def loaded(self) -> None:
        """The shards have been overwritten. Bring whatever follows from them up to date."""

    def prepare(self) -> None:
        if self._staging is None:
            release_memory()
            self._staging = CheckpointBuffer([shard for shard in self.shards() if shard.saved], early=True)

    def stage(self) -> None:
        shards = [shard for shard in self.shards() if shard.saved]
        if self._staging is None:
            release_memory()
            self._staging = CheckpointBuffer(shards)
        self._staging.copy(shards)

    def write(self, folder: Location, seconds: float, silence: float, storage: bytes | None = None) -> None:
        assert self._staging is not None
        writer = self._writer
        if writer is None:
            fds = (self._staging.buffer.descriptor,)
            writer = WorkerProcess(
                "treadle.checkpoint.writer", pickle.dumps(fds), "Its writer", heartbeats=True, pass_fds=fds
            )
            self._writer = writer
        job = WriteJob(folder, self._staging.staged, seconds, *self.place, storage)
        try:
            problem = writer.wait(writer.call(job), seconds, silence)
        except TimedOut:
            problem = "It was not written within checkpoint.timeout."
        if problem:
            raise RunError(problem)

    async def write_aside(self, folder: Location, seconds: float, silence: float, storage: bytes | None) -> None:
        """`write`, on a worker that goes on taking other calls."""
        await asyncio.to_thread(self.write, folder, seconds, silence, storage)

    def stop_writing(self) -> None:
        writer = self._writer
        self._writer = None
        if writer:
            writer.close()

    async def stop_writing_aside(self) -> None:
        await asyncio.to_thread(self.stop_writing)

    def load(self, folder: Location, storage: bytes | None = None) -> str | None:
        try:
            open_tensors(folder, storage).fill(*self.shards())
        except Corrupt as problem:
            return str(problem)
        except OSError as error:
            raise RunError(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
        self.loaded()
        return None

    def close(self) -> None:
        self.stop_writing()
        staging = self._staging
        self._staging = None
        if staging:
            staging.buffer.close()
