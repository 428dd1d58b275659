"""A replica's side of the fleet's messages, whatever its engine."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from treadle.protocols import Engine
from treadle.records import Request, Turn

POLL_SECONDS = 0.1  # The longest that a new request or an abort waits for its turn to be sent.
Ended = dict[str, Turn | BaseException]


class Exchange:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[asyncio.Task[Turn], str] = {}
        self._held: dict[str, Request] = {}
        self.state = "starting"  # Unless it is up, new requests wait here, since the engine would refuse them.
        self.version: int | None = None

    @property
    def up(self) -> bool:
        return self.state == "up"

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> Ended:
        """The requests join together. Returns what has ended, after a short wait."""
        self._held |= {request.id: request for request in requests}
        if self.up:
            self._running |= {asyncio.create_task(self._engine.generate(it)): it.id for it in self._held.values()}
            self._held = {}
            await asyncio.sleep(0)  # So that the engine knows them before any is aborted.
        ended: Ended = {}
        for request_id in aborts:
            if request_id in self._held:
                ended[request_id] = Turn(self._held.pop(request_id).context, (), (), (), "abort")
            await self._engine.abort(request_id)
        if self._running:
            await asyncio.wait(self._running, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        elif not ended:
            await asyncio.sleep(POLL_SECONDS)
        done = [task for task in self._running if task.done()]
        return ended | {self._running.pop(task): task.exception() or task.result() for task in done}

    async def pause(self) -> None:
        self.state = "starting" if self.version is None else "draining"
        await asyncio.sleep(0)  # Those that have just been let through reach the engine first.

    def resume(self, version: int) -> None:
        self.state, self.version = "up", version

    def status(self) -> dict[str, Any]:
        """Fields of a `Service`."""
        return {"state": self.state, "version": self.version}
