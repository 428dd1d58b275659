"""Several replicas as one engine. A group goes whole to the least loaded, so that its prompt is computed once."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treadle.cluster.waiting import result, stacks
from treadle.cluster.workers import WorkerGroup
from treadle.errors import WorkerLost
from treadle.records import Request, Turn


@dataclass
class _Replica:
    rank: int
    life: int  # Which of the processes that have had this rank has been sent the open requests.
    open: dict[str, tuple[Request, asyncio.Future[Turn]]] = field(default_factory=dict)
    load: int = 0  # The tokens that its open requests may yet come to.
    unsent: list[Request] = field(default_factory=list)
    aborted: set[str] = field(default_factory=set)  # Of the open ones.
    pump: asyncio.Task[None] | None = None


class Fleet:
    def __init__(self, workers: WorkerGroup, mend: Callable[[WorkerLost], None]) -> None:
        """`mend` blocks until lost replicas have been replaced and serve again, or raises."""
        self._workers = workers
        self._mend = mend
        self._mending = asyncio.Lock()  # Meanwhile all the replicas pause, so nothing is sent to any.
        self._beyond_mending: Exception | None = None
        self._replicas = [_Replica(rank, workers.lives[rank]) for rank in workers.leaders]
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
        replica.open[request.id] = (request, future)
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
                replica.aborted.add(request_id)

    async def flush(self) -> None:
        for replica in self._replicas:
            life = self._workers.lives[replica.rank]
            try:
                await result(self._workers.send_to(replica.rank, "flush"), "flush")
            except WorkerLost as lost:
                await self._recover(replica.rank, life, lost)

    async def _pump(self, replica: _Replica) -> None:
        try:
            while replica.open:
                try:
                    await self._exchange(replica)
                except WorkerLost as lost:
                    await self._recover(replica.rank, replica.life, lost)
        except Exception as error:
            replica.unsent = []
            _settle(replica, dict.fromkeys(replica.open, error))

    async def _exchange(self, replica: _Replica) -> None:
        """Carries messages both ways for as long as the replica has work."""
        workers, passes, moved = self._workers, -1, time.monotonic()
        while replica.open:
            async with self._mending:
                if replica.life != workers.lives[replica.rank]:  # A new process: the same requests, with their seeds.
                    replica.life, replica.unsent = workers.lives[replica.rank], [r for r, _ in replica.open.values()]
                call = workers.send_to(replica.rank, "exchange", replica.unsent, replica.aborted)
                replica.unsent = []
            ended, now = await result(call, "generation")
            if now != passes or ended:
                passes, moved = now, time.monotonic()
            elif time.monotonic() - moved > workers.timeout:
                message = f"{call} made no progress in generation for {workers.timeout:g} seconds."
                raise WorkerLost(
                    "\n".join([message, *await asyncio.to_thread(stacks, [call])]), {(call.role, call.rank)}
                )
            _settle(replica, ended)

    async def _recover(self, rank: int, life: int, lost: WorkerLost) -> None:
        async with self._mending:
            if self._beyond_mending is None and self._workers.lives[rank] == life:
                try:
                    await asyncio.to_thread(self._mend, lost)
                except Exception as error:
                    self._beyond_mending = error
            if self._beyond_mending:
                raise self._beyond_mending


def _settle(replica: _Replica, ended: Mapping[str, Turn | BaseException]) -> None:
    for request_id, outcome in ended.items():
        replica.aborted.discard(request_id)
        if not (future := replica.open.pop(request_id)[1]).done():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
