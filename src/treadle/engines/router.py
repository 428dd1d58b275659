"""Several replicas as one engine. A group goes whole to the least loaded, so that its prompt is computed once."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from treadle.engines.replica import POLL_SECONDS, Replica
from treadle.errors import RunError, WorkerLost
from treadle.records import Request, Service, Turn
from treadle.runtime.waiting import result, stacks
from treadle.runtime.workers import WorkerGroup

MAX_HOMES = 4096
STATUS_SECONDS = 5
T = TypeVar("T")
# It blocks until lost replicas have been replaced and serve again, or raises. It is told how to see if they already do.
Recover = Callable[[WorkerLost, Callable[[], bool]], None]


@dataclass(eq=False)
class _Link:
    """The router's side of one replica."""

    rank: int
    life: int  # Which of the processes that have had this rank has been sent the open requests.
    open: dict[str, tuple[Request, asyncio.Future[Turn]]] = field(default_factory=dict)
    load: int = 0  # The tokens that its open requests may yet come to.
    unsent: list[Request] = field(default_factory=list)
    aborted: set[str] = field(default_factory=set)  # Of the open ones.
    pump: asyncio.Task[None] | None = None
    lost: bool = False


class GroupHomes(Generic[T]):
    """Where each of the latest groups went, so that its later turns find their prefixes there."""

    def __init__(self) -> None:
        self._homes: dict[str, T] = {}

    def choose(self, request: Request, among: Sequence[T], load: Callable[[T], Any]) -> T:
        group = request.group or request.id
        home = self._homes.pop(group, None)
        self._homes[group] = home = home if home is not None and home in among else min(among, key=load)
        if len(self._homes) > MAX_HOMES:
            del self._homes[next(iter(self._homes))]
        return home

    def clear(self) -> None:
        self._homes.clear()


class ReplicaRouter:
    def __init__(self, workers: WorkerGroup[Replica], recover: Recover) -> None:
        self._workers = workers
        self._replace = recover
        self._recovering = asyncio.Lock()
        self._fatal: Exception | None = None
        self._replicas = [_Link(rank, workers.lives[rank]) for rank in workers.leaders]
        self._homes = GroupHomes[_Link]()

    async def generate(self, request: Request) -> Turn:
        replica = self._homes.choose(request, self._replicas, lambda it: (it.lost, it.load))
        future = asyncio.get_running_loop().create_future()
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
            life = self._workers.lives[replica.rank]
            try:
                if call := self._workers.send_if_up(replica.rank, life, Replica.flush):
                    await result(call, "flush")
            except WorkerLost as lost:
                await self._recover(replica, life, lost)

    async def services(self) -> list[Service]:
        """As each replica itself says. One that does not say is down."""
        listed = await asyncio.gather(*(self._service(n, replica) for n, replica in enumerate(self._replicas)))
        return [service for some in listed for service in some]

    async def _service(self, number: int, replica: _Link) -> list[Service]:
        workers, rank = self._workers, replica.rank
        address = f"{workers.pool.launcher}://{workers.pool.host(rank)}"
        service = Service(f"{workers.role}-{number}", address, "starting", None, len(replica.open))
        try:
            if call := workers.send_if_up(rank, workers.lives[rank], Replica.status):
                status = await result(replace(call, timeout=STATUS_SECONDS), "status")
                members = enumerate(status.get("members", [status]), number)
                return [replace(service, name=f"{workers.role}-{at}", **member) for at, member in members]
        except RunError:
            return [replace(service, state="down")]
        return [service]

    async def _pump(self, replica: _Link) -> None:
        try:
            while replica.open:
                try:
                    await self._exchange(replica)
                except WorkerLost as lost:
                    await self._recover(replica, replica.life, lost)
        except Exception as error:
            replica.unsent = []
            _settle(replica, dict.fromkeys(replica.open, error))

    async def _exchange(self, replica: _Link) -> None:
        """Carries messages both ways for as long as the replica has work."""
        workers, passes, moved = self._workers, -1, time.monotonic()
        while replica.open:
            if replica.life != workers.lives[replica.rank]:  # A new process: the same requests, with their seeds.
                replica.life = workers.lives[replica.rank]
                replica.unsent = [request for request, _ in replica.open.values()]
            call = workers.send_if_up(replica.rank, replica.life, Replica.exchange, replica.unsent, replica.aborted)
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

    async def _recover(self, replica: _Link, life: int, lost: WorkerLost) -> None:
        def still_lost() -> bool:
            return self._workers.lives[replica.rank] == life

        replica.lost = True
        async with self._recovering:
            if self._fatal is None and still_lost():
                try:
                    await asyncio.to_thread(self._replace, lost, still_lost)
                except Exception as error:
                    self._fatal = error
            if self._fatal:
                raise self._fatal
        replica.lost = False


def _settle(replica: _Link, ended: Mapping[str, Turn | BaseException]) -> None:
    for request_id, outcome in ended.items():
        replica.aborted.discard(request_id)
        _, future = replica.open.pop(request_id)
        if not future.done():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
