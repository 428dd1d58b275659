"""Running servers that join and leave: those that a file lists. One worker has them all, as one engine.

A server takes requests only once it has loaded the present weights and reproduced the trainer's probe.
"""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from treadle.chat.tokenizer import verbatim
from treadle.config.roles import base_url
from treadle.engines.replica import EngineSpec, Replica
from treadle.engines.router import GroupHomes
from treadle.engines.servers.api import HttpClient, Launch, Unreachable
from treadle.engines.servers.engine import ServerEngine
from treadle.engines.servers.server import SERVER_APIS, Server
from treadle.errors import InputError, RunError, at_line
from treadle.model.loading import find_model, named_skeleton
from treadle.model.routing import routed_layers
from treadle.records import Request, Turn
from treadle.system.files import read_text

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
MAX_LOSSES = 3  # Of servers under one request. It may be what kills them.


def listed_urls(file: Path) -> list[str]:
    """One a line. `#` starts a comment."""
    urls = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if text := line.partition("#")[0].strip():
            with at_line(str(file), number):
                try:
                    urls.append(base_url(text))
                except ValueError as error:
                    raise InputError(f"this line {error}.") from None
    return list(dict.fromkeys(urls))


@dataclass(eq=False)
class _FleetServer:
    url: str
    state: str = "starting"
    version: int | None = None
    server: Server | None = None  # From when it answers until it is lost.
    engine: ServerEngine | None = None
    problem: Exception | None = None  # Why it last failed.
    listed: bool = True
    load: int = 0  # The tokens that its requests may yet come to.
    open: dict[str, asyncio.Task[Turn | None]] = field(default_factory=dict)
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Fleet:
    def __init__(self, spec: EngineSpec, file: Path) -> None:
        source = find_model(spec.model.name, spec.model.trust_remote_code)
        self.passes = 0
        self.weights: Path | None = None  # A folder, which changes only between `hold` and `serve`.
        self.probe: Turn | None = None
        self._spec = spec
        self._file = file
        self._launch = Launch(spec, source, "float32", cuda=False)
        self._detokenize = functools.partial(verbatim, source.tokenizer)
        self._routed_layers = routed_layers(named_skeleton(source, torch.float32))
        self._members: dict[str, _FleetServer] = {}
        self._homes = GroupHomes[_FleetServer]()
        self._version: int | None = None  # While it admits requests.
        self._aborted: dict[str, bool] = {}  # Of each open request.
        self._changed = asyncio.Condition()
        self._tasks: set[asyncio.Task[None]] = set()
        self._file_problem = ""

    async def generate(self, request: Request) -> Turn:
        """One whose server is lost or leaves is redone on another, with the same seed."""
        self._aborted[request.id] = False
        losses = 0
        try:
            while losses < MAX_LOSSES:
                async with self._changed:
                    await self._changed.wait_for(lambda: self._aborted[request.id] or self._serving)
                if self._aborted[request.id]:
                    return Turn(request.context, (), (), (), "abort")
                member = self._homes.choose(request, self._serving, lambda it: it.load)
                try:
                    if turn := await self._run_on(member, request):
                        return turn
                except Unreachable as error:
                    losses += 1
                    self._lose(member, error)
            raise RunError(f"One request has had {MAX_LOSSES} servers fail under it. The last: {member.problem}")
        finally:
            del self._aborted[request.id]

    async def abort(self, request_id: str) -> None:
        if request_id in self._aborted:
            self._aborted[request_id] = True
            for member in list(self._members.values()):
                if member.engine and request_id in member.open:
                    await member.engine.abort(request_id)
            await self._notify()

    async def flush(self) -> None:
        self._homes.clear()
        for member in self._serving:
            async with self._changing(member):
                if member.engine:
                    await member.engine.flush()

    async def hold(self, drain: float = 0) -> None:
        self._version = None
        await asyncio.gather(*(self._hold(member, drain) for member in self._members.values()))

    async def serve(self, version: int) -> None:
        """Those that have answered so far get the weights now. Others get them when they do, holding up nobody."""
        first = not self._tasks
        if first:
            self._read_file()
            self._keep_running(self._watch_file())
            await asyncio.gather(*map(self._ping, self._members.values()))
        await asyncio.gather(*(self._bring_up(member, version) for member in self._members.values()))
        self._version = version
        refusals = [it.problem for it in self._members.values() if not isinstance(it.problem, Unreachable | None)]
        if refusals and not self._serving:
            raise refusals[0]
        if not self._serving:
            log.warning(f"No server of {self._file} is up. Requests wait for one, for up to ray.timeout.")
        await self._notify()

    def services(self) -> list[dict[str, Any]]:
        members = self._members.values()
        return [{"url": it.url, "state": it.state, "version": it.version, "load": len(it.open)} for it in members]

    @property
    def _serving(self) -> Sequence[_FleetServer]:
        return [] if self._version is None else [it for it in self._members.values() if it.state == "up"]

    async def _run_on(self, member: _FleetServer, request: Request) -> Turn | None:
        """None if it was taken from that member."""

        async def run() -> Turn | None:
            wanted = member.state == "up" and not self._aborted.get(request.id, True)
            return await member.engine.generate(request) if wanted and member.engine else None

        cost = len(request.context) + request.max_tokens
        member.load += cost
        task = member.open[request.id] = asyncio.create_task(run())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            member.load -= cost
            del member.open[request.id]
        self.passes += not task.cancelled()
        return None if task.cancelled() else task.result()

    async def _watch_file(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._read_file()

    def _read_file(self) -> None:
        try:
            urls = listed_urls(self._file)
        except InputError as error:
            if str(error) != self._file_problem:
                log.warning(f"{error} The servers stay as they are.")
            self._file_problem = str(error)
            return
        self._file_problem = ""
        for url in urls:
            if url not in self._members:
                self._members[url] = _FleetServer(url)
                self._keep_running(self._look_after(self._members[url]))
        for url, member in self._members.items():
            member.listed = url in urls

    async def _look_after(self, member: _FleetServer) -> None:
        while member.listed:
            await asyncio.sleep(POLL_SECONDS)
            await self._ping(member)
            if member.listed and member.server and member.state != "up" and self._version is not None:
                if await self._bring_up(member, None):
                    log.warning(f"The server {member.url} has joined, with version {member.version} of the weights.")
                    await self._notify()
                elif member.problem:
                    await asyncio.sleep(10 * POLL_SECONDS)  # Loading the weights again and again would not help.
        await self._leave(member)

    async def _ping(self, member: _FleetServer) -> None:
        if member.server and not member.server.serving:
            return
        http = HttpClient(member.url, os.environ.get("TREADLE_ENGINE_KEY", ""), self._spec.timeout)
        api = SERVER_APIS[self._spec.section.engine](http, self._launch)
        try:
            await api.load(self._spec.silence if member.server else min(self._spec.silence, 10))
        except RunError as error:
            if not (member.server and member.changing.locked()):  # It may be too busy loading to answer.
                self._lose(member, error)
        else:
            if member.server is None:
                member.server, member.state = Server(api, None), "starting"
                member.engine = ServerEngine(api, self._detokenize, self._routed_layers)

    async def _bring_up(self, member: _FleetServer, version: int | None) -> bool:
        """To that version, or else to the one that is being served by the time that it is this member's turn."""
        async with self._changing(member):
            server, engine = member.server, member.engine
            version = self._version if version is None else version
            if not (server and engine and member.listed) or version is None or member.state == "up":
                return False
            await server.pause()
            if self.weights:
                await server.api.reload(self.weights)
            await server.wake()
            await server.check(engine, self.probe)
            await engine.serve(version)
            if member.server is server:
                member.state, member.version, member.problem = "up", version, None
        return member.state == "up"

    async def _hold(self, member: _FleetServer, drain: float) -> None:
        async with self._changing(member):
            if member.server and member.engine and member.state == "up":
                member.state = "draining"
                await self._drain(member.engine, drain)

    async def _leave(self, member: _FleetServer) -> None:
        """It is left serving, with the weights that it has."""
        async with self._changing(member):
            member.state = "draining"
            if member.engine:
                await self._drain(member.engine, self._spec.drain)
                await asyncio.sleep(0.01)  # Those that have just ended are handed back first.
        self._take_requests(member)
        del self._members[member.url]
        log.warning(f"The server {member.url} has left.")

    async def _drain(self, engine: ServerEngine, seconds: float) -> None:
        async with asyncio.timeout(seconds + self._spec.silence):
            await engine.hold(seconds)

    @contextlib.asynccontextmanager
    async def _changing(self, member: _FleetServer) -> AsyncIterator[None]:
        """One change at a time. A member that fails it, or takes long enough to endanger this worker, is lost."""
        async with member.changing:
            start = time.monotonic()
            try:
                async with asyncio.timeout(self._spec.drain + self._spec.timeout / 2):
                    yield
            except TimeoutError:
                self._lose(member, Unreachable(f"{member.url} gave no answer for {time.monotonic() - start:.0f} s."))
            except (RunError, InputError) as error:
                self._lose(member, error)

    def _lose(self, member: _FleetServer, error: Exception) -> None:
        """If it answers again, it joins as a new one: it may have restarted with other weights."""
        if member.listed and type(error) is not type(member.problem):
            log.warning(f"The server {member.url} is left out until it works: {error}")
        member.state, member.version, member.problem = "down", None, error
        member.server = member.engine = None
        self._take_requests(member)

    def _take_requests(self, member: _FleetServer) -> None:
        for task in member.open.values():
            task.cancel()

    def _keep_running(self, coroutine: Any) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


class FleetReplica(Replica):
    """To the router and the weight sync, a fleet is one server that they attach to."""

    engine: Fleet

    def __init__(self, spec: EngineSpec, file: Path) -> None:
        super().__init__(spec.synced, spec.drain)
        self.engine = Fleet(spec, file)

    async def status(self) -> dict[str, Any]:
        return {"members": self.engine.services()}

    async def wake_weights(self) -> None:
        """It never sleeps."""

    async def reload(self, folder: Path, version: int) -> None:
        self.engine.weights, self.verified = folder, version

    def expect(self, probe: Turn) -> None:
        self.engine.probe = probe

    def targets(self, *_: Any) -> Any:
        raise AssertionError("Its weights come from a folder.")
