"""A trainer rank's side of checkpoints: staging its shards, minding its writer, and loading."""

import asyncio
import contextlib
import sys
import threading
import time
from abc import ABC, abstractmethod
from multiprocessing import Pipe
from pathlib import Path

from treadle.checkpoint.manifest import Corrupt
from treadle.checkpoint.staging import Job, Staging
from treadle.checkpoint.tensors import Shard, Stored
from treadle.devices.accelerator import release_memory
from treadle.devices.processes import Child
from treadle.errors import RunError

START_SECONDS = 300  # For a writer to import torch.


class _Writer:
    def __init__(self, buffer: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            fds = [theirs.fileno(), buffer]
            self.child = Child([sys.executable, "-P", "-m", "treadle.checkpoint.writer", *map(str, fds)], fds)
        self._started = False

    def write(self, job: Job, silence: float) -> None:
        sent = heard = time.monotonic()
        # Sending can block for as long as the writer does not read.
        threading.Thread(target=self._send, args=(job,), daemon=True).start()
        try:
            while (now := time.monotonic()) - sent < job.seconds:
                if self._connection.poll(0.5):
                    heard, self._started = time.monotonic(), True
                    if problem := self._connection.recv():
                        raise RunError(problem)
                    if problem is not None:
                        return
                elif now - heard > silence and (self._started or self.child.stopped or now - heard > START_SECONDS):
                    raise RunError("Its writer froze.")
        except (EOFError, OSError):
            raise RunError(f"Its writer died, with exit status {self.child.kill()}.") from None
        raise RunError("It was not written within checkpoint.timeout.")

    def _send(self, job: Job) -> None:
        with contextlib.suppress(OSError):  # The reader finds out why.
            self._connection.send(job)


class Saving(ABC):
    """What a trainer rank inherits to have checkpoints. Every rank gets every call. `protocols.State` explains them."""

    _staging: Staging | None = None
    _writer: _Writer | None = None
    place = (0, 1)  # This rank, and how many there are.

    @abstractmethod
    def shards(self) -> list[Shard]:
        """This rank's part of all that training changes. It is the same list of names each time."""

    @abstractmethod
    def loaded(self) -> None:
        """The shards have been overwritten. Bring whatever follows from them up to date."""

    def stage(self) -> None:
        shards = [shard for shard in self.shards() if shard.saved]
        if self._staging is None:
            release_memory()
            self._staging = Staging(shards)
        self._staging.copy(shards)

    def write(self, folder: Path, seconds: float, silence: float) -> None:
        assert self._staging is not None
        self._writer = self._writer or _Writer(self._staging.buffer.descriptor)
        self._writer.write(Job(folder, self._staging.staged, seconds, *self.place), silence)

    async def write_aside(self, folder: Path, seconds: float, silence: float) -> None:
        """`write`, on a worker that goes on taking other calls."""
        await asyncio.to_thread(self.write, folder, seconds, silence)

    def stop_writing(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.child.kill()

    async def stop_writing_aside(self) -> None:
        await asyncio.to_thread(self.stop_writing)

    def load(self, folder: Path) -> str | None:
        stored = Stored(folder)
        try:
            for shard in self.shards():
                stored.fill(shard)
        except Corrupt as problem:
            return str(problem)
        self.loaded()
        return None

    def close(self) -> None:
        self.stop_writing()
        staging, self._staging = self._staging, None
        if staging:
            staging.buffer.close()
