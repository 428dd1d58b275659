"""The processes that play episodes. What one episode does to its process costs no other.

A process plays many at once. If it dies or stops answering, nobody can tell whose fault that was, so each of its
episodes is played again in a process of its own.
"""

import asyncio
import contextlib
import itertools
import socket
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

from treadle.config.rollout import EpisodeConfig
from treadle.errors import InputError, RunError, summary
from treadle.rollout.agents.worker import Scores, receive, send
from treadle.system.imports import pickled
from treadle.system.processes import Child

START_SECONDS = 300
CANCEL_SECONDS = 3  # For an episode that is told to end, before its whole process counts as stuck.
ALONE_AT_ONCE = 4
Result = tuple[Scores, str | None]


class Lost(Exception):
    """The process went, with this episode in it."""


class _Worker:
    def __init__(self, door: str, recipe: bytes) -> None:
        self._ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", "treadle.rollout.agents.worker", str(theirs.fileno())]
            self._child = Child(command, [theirs.fileno()])
        self._numbers = itertools.count()
        self._playing: dict[int, asyncio.Future[Result]] = {}
        self._fate: str | None = None
        self.users = 0
        self.retired = False  # It takes no more episodes.
        self.loaded = asyncio.create_task(self._load(door, recipe))

    async def _load(self, door: str, recipe: bytes) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._ours)
        send(self._writer, (sys.path, recipe))
        try:
            problem = await asyncio.wait_for(receive(reader), START_SECONDS)
        except (EOFError, OSError):
            problem = "its process ended or hung while loading it."
        if problem:
            raise InputError(f"{door}: {problem}")
        self._listening = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, *result = await receive(reader)
                if (future := self._playing.get(number)) and not future.done():
                    future.set_result(tuple(result))
        await self.end()

    async def play(self, episode: tuple[Any, ...], seconds_left: Callable[[], float], limit: float) -> Result:
        if self._fate:
            raise Lost(self._fate)
        future = self._playing[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        send(self._writer, (number, episode))
        try:
            while not future.done() and (left := seconds_left()) > 0:
                await asyncio.wait([future], timeout=max(left, 0.1))
            if future.done():
                return future.result()
            self.retired = True  # Whatever the episode started, threads and processes too, goes when this does.
            send(self._writer, (number, None))
            late = f"It did not end within the {limit:g} seconds of episode.seconds."
            if (await asyncio.wait([future], timeout=CANCEL_SECONDS))[1]:
                await self.end(late)
            return {}, f"{late}\n{future.result()[1] or ''}".rstrip()
        finally:
            del self._playing[number]

    async def end(self, fate: str | None = None) -> None:
        self.retired, self._fate = True, self._fate or fate
        status = await asyncio.to_thread(self._child.kill)
        self._fate = self._fate or f"Its process died, with exit status {status}."
        for future in self._playing.values():
            if not future.done():
                future.set_exception(Lost(self._fate))
        if writer := getattr(self, "_writer", None):
            writer.close()

    def kill(self) -> None:
        self._child.kill()


class AgentPool:
    """All but `close` is called on the event loop."""

    def __init__(self, door: str, code: Any, config: EpisodeConfig) -> None:
        self._door = door
        self._config = config
        try:
            self._recipe = pickled((door, code))
        except Exception as error:
            raise InputError(f"{door} cannot be sent to a worker process ({summary(error)}).") from None
        self._workers: set[_Worker] = set()
        self._alone = asyncio.Semaphore(ALONE_AT_ONCE)
        self._closed = False

    async def check(self) -> None:
        async with self.worker(alone=False):
            pass

    @contextlib.asynccontextmanager
    async def worker(self, alone: bool) -> AsyncIterator[_Worker]:
        async with self._alone if alone else contextlib.nullcontext():
            if self._closed:
                raise RunError("The agents' pool is closed.")
            serving = [worker for worker in self._workers if not worker.retired]
            worker = min(serving, key=lambda worker: worker.users, default=None)
            if alone or worker is None or (worker.users and len(serving) < self._config.workers):
                self._workers.add(worker := _Worker(self._door, self._recipe))
                worker.retired = alone
            worker.users += 1
            try:
                await asyncio.shield(worker.loaded)
                yield worker
            finally:
                worker.users -= 1
                if worker.retired and not worker.users:
                    await worker.end()
                    self._workers.discard(worker)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.kill()
