"""Several replicas as one engine. A group goes whole to the least loaded, so that its prompt is computed once."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.cluster.waiting import result
from treadle.cluster.workers import WorkerGroup
from treadle.errors import RunError
from treadle.records import Request, Turn


@dataclass
class _Replica:
    rank: int
    open: dict[str, asyncio.Future[Turn]] = field(default_factory=dict)
    load: int = 0  # The tokens that its open requests may yet come to.
    unsent: list[Request] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)
    pump: asyncio.Task[None] | None = None


class Fleet:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._replicas = [_Replica(rank) for rank in range(workers.size)]
        self._homes: dict[str, tuple[_Replica, set[str]]] = {}  # For each group: where its open requests are.

    async def generate(self, request: Request) -> Turn:
        group = request.group or request.id
        if group not in self._homes:
            self._homes[group] = (min(self._replicas, key=lambda replica: replica.load), set())
        replica, members = self._homes[group]
        future = asyncio.get_running_loop().create_future()
        cost = len(request.context) + request.max_tokens
        members.add(request.id)
        replica.load += cost
        replica.open[request.id] = future
        replica.unsent.append(request)
        if replica.pump is None or replica.pump.done():
            replica.pump = asyncio.create_task(self._pump(replica))
        try:
            return await future
        except asyncio.CancelledError:
            await self.abort(request.id)
            raise
        finally:
            replica.load -= cost
            members.discard(request.id)
            if not members:
                del self._homes[group]

    async def abort(self, request_id: str) -> None:
        for replica in self._replicas:
            if request_id in replica.open:
                replica.aborts.append(request_id)

    async def flush(self) -> None:
        await asyncio.gather(*(result(call, "flush") for call in self._workers.send("flush")))

    async def _pump(self, replica: _Replica) -> None:
        """Carries messages both ways for as long as the replica has work."""
        timeout, passes, moved = self._workers.timeout, -1, time.monotonic()
        try:
            while replica.open:
                call = self._workers.send_to(replica.rank, "exchange", replica.unsent, replica.aborts)
                replica.unsent, replica.aborts = [], []
                ended, now = await result(call, "generation")
                if now != passes:
                    passes, moved = now, time.monotonic()
                elif time.monotonic() - moved > timeout:
                    raise RunError(f"{call} made no progress in generation for {timeout:g} seconds.")
                _settle(replica, ended)
        except Exception as error:
            replica.unsent = []
            _settle(replica, dict.fromkeys(replica.open, error))


def _settle(replica: _Replica, ended: Mapping[str, Turn | BaseException]) -> None:
    for request_id, outcome in ended.items():
        if not (future := replica.open.pop(request_id)).done():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
