"""The engine in the driver's process. There is nothing to sync: it reads the very tensors that the trainer updates."""

import asyncio
from typing import Any

from treadle.engines.builtin.engine import BuiltinEngine
from treadle.records import Request, Service, Turn
from treadle.system.threads import Background


class SharedEngine:
    """Both the `Engine` and the `WeightSync`. Requests wait while the trainer works."""

    def __init__(self, engine: BuiltinEngine, background: Background) -> None:
        self._engine = engine
        self._background = background
        self._serving = asyncio.Event()
        self._version: int | None = None
        self._load = 0

    async def generate(self, request: Request) -> Turn:
        self._load += 1
        try:
            while not self._serving.is_set():
                await self._serving.wait()
            return await self._engine.generate(request)
        finally:
            self._load -= 1

    async def abort(self, request_id: str) -> None:
        await self._engine.abort(request_id)

    async def flush(self) -> None:
        await self._engine.flush()

    async def services(self) -> list[Service]:
        state: Any = "up" if self._serving.is_set() else "starting" if self._version is None else "draining"
        return [Service("rollout-0", "local", state, self._version, self._load)]

    def release(self) -> None:
        self._background.run(self._hold())

    def publish(self, version: int) -> None:
        self._background.run(self._serve(version))

    async def _hold(self) -> None:
        self._serving.clear()
        await self._engine.hold()

    async def _serve(self, version: int) -> None:
        await self._engine.serve(version)
        self._version = version
        self._serving.set()
