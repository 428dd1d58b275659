"""Several replicas as one engine. A group goes whole to the least loaded, so that its prompt is computed once."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from treadle.engines.replica import POLL_SECONDS
from treadle.errors import RunError, WorkerLost
from treadle.records import Request, Service, Turn
from treadle.runtime.waiting import result, stacks
from treadle.runtime.workers import WorkerGroup

MAX_HOMES = 4096
STATUS_SECONDS = 5
# It blocks until lost replicas have been replaced and serve again, or raises. It is told how to see if they already do.
Mend = Callable[[WorkerLost, Callable[[], bool]], None]


@dataclass
class _Replica:
    rank: int
    life: int  # Which of the processes that have had this rank has been sent the open requests.
    open: dict[str, tuple[Request, asyncio.Future[Turn]]] = field(default_factory=dict)
    load: int = 0  # The tokens that its open requests may yet come to.
    unsent: list[Request] = field(default_factory=list)
    aborted: set[str] = field(default_factory=set)  # Of the open ones.
    pump: asyncio.Task[None] | None = None
    lost: bool = False


class ReplicaRouter:
    def __init__(self, workers: WorkerGroup, mend: Mend) -> None:
        self._workers = workers
        self._mend = mend
        self._mending = asyncio.Lock()
        self._beyond_mending: Exception | None = None
        self._replicas = [_Replica(rank, workers.lives[rank]) for rank in workers.leaders]
        self._homes: dict[str, _Replica] = {}  # Of the latest groups, whose later turns find their prefixes there.

    async def generate(self, request: Request) -> Turn:
        replica, future = self._home(request), asyncio.get_running_loop().create_future()
        cost = len(request.context) + request.max_tokens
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

    async def abort(self, request_id: str) -> None:
        for replica in self._replicas:
            if request_id in replica.open:
                replica.aborted.add(request_id)

    async def flush(self) -> None:
        self._homes.clear()
        for replica in self._replicas:
            life, call = self._workers.send_if_up(replica.rank, "flush")
            try:
                await result(call, "flush") if call else None
            except WorkerLost as lost:
                await self._recover(replica, life, lost)

    async def services(self) -> list[Service]:
        """As each replica itself says. One that does not say is down."""
        return await asyncio.gather(*(self._service(n, replica) for n, replica in enumerate(self._replicas)))

    async def _service(self, number: int, replica: _Replica) -> Service:
        service = Service(f"rollout-{number}", self._workers.address(replica.rank), "starting", None, len(replica.open))
        try:
            if call := self._workers.send_if_up(replica.rank, "status")[1]:
                return replace(service, **await result(replace(call, timeout=STATUS_SECONDS), "status"))
        except RunError:
            return replace(service, state="down")
        return service

    def _home(self, request: Request) -> _Replica:
        group = request.group or request.id
        replica = self._homes.pop(group, None) or min(self._replicas, key=lambda it: (it.lost, it.load))
        self._homes[group] = replica
        if len(self._homes) > MAX_HOMES:
            del self._homes[next(iter(self._homes))]
        return replica

    async def _pump(self, replica: _Replica) -> None:
        try:
            while replica.open:
                try:
                    await self._exchange(replica)
                except WorkerLost as lost:
                    await self._recover(replica, replica.life, lost)
        except Exception as error:
            replica.unsent = []
            _settle(replica, dict.fromkeys(replica.open, error))

    async def _exchange(self, replica: _Replica) -> None:
        """Carries messages both ways for as long as the replica has work."""
        workers, passes, moved = self._workers, -1, time.monotonic()
        while replica.open:
            if replica.life != workers.lives[replica.rank]:  # A new process: the same requests, with their seeds.
                replica.life, replica.unsent = workers.lives[replica.rank], [r for r, _ in replica.open.values()]
            _, call = workers.send_if_up(replica.rank, "exchange", replica.unsent, replica.aborted, life=replica.life)
            if call is None:
                await asyncio.sleep(POLL_SECONDS)
                continue
            replica.unsent = []
            ended, now = await result(call, "generation")
            if now != passes or ended or now is None:  # None is a replica that has been paused.
                passes, moved = now, time.monotonic()
            elif time.monotonic() - moved > workers.timeout:
                message = f"{call} made no progress in generation for {workers.timeout:g} seconds."
                raise WorkerLost(
                    "\n".join([message, *await asyncio.to_thread(stacks, [call])]), {(call.role, call.rank)}
                )
            _settle(replica, ended)

    async def _recover(self, replica: _Replica, life: int, lost: WorkerLost) -> None:
        def still_lost() -> bool:
            return self._workers.lives[replica.rank] == life

        replica.lost = True
        async with self._mending:
            if self._beyond_mending is None and still_lost():
                try:
                    await asyncio.to_thread(self._mend, lost, still_lost)
                except Exception as error:
                    self._beyond_mending = error
            if self._beyond_mending:
                raise self._beyond_mending
        replica.lost = False


def _settle(replica: _Replica, ended: Mapping[str, Turn | BaseException]) -> None:
    for request_id, outcome in ended.items():
        replica.aborted.discard(request_id)
        if not (future := replica.open.pop(request_id)[1]).done():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
