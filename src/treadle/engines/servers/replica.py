"""The worker on each of a server's devices. All stage weights, and the first also runs the server and talks to it."""

import asyncio
import contextlib
import functools
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.device import gpu_uuid, pick_device, synchronize
from treadle.accelerator.transfers import SharedBuffer, shareable
from treadle.chat.tokenizer import verbatim
from treadle.engines.host_weights import HostWeights
from treadle.engines.replica import Ended, EngineSpec, Replica
from treadle.engines.servers.api import Nodes, Unreachable
from treadle.engines.servers.engine import ServerEngine
from treadle.engines.servers.server import Server, count_nodes, start_server
from treadle.errors import RunError, WorkerLost
from treadle.model.loading import find_model, named_skeleton
from treadle.model.names import checkpoint_parts
from treadle.model.routing import routed_layers
from treadle.records import HeadOutputs, Request, Scores, Turn
from treadle.runtime.host import compute
from treadle.system.sockets import listen
from treadle.weight_sync.buckets import Piece, Spec, WeightSlice
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.receiver import StagingReceiver, check_names

PING_SECONDS = 2


class ServerWorker:
    """What a replica and a scorer have in common."""

    def __init__(self, spec: EngineSpec) -> None:
        self.device = pick_device()
        self._spec = spec
        self._source = source = find_model(spec.model.name, spec.model.trust_remote_code)
        self._skeleton = named_skeleton(source, torch.float32)
        self.server: Server | None = None  # Of the first worker alone.
        self._part: Server | None = None  # Of the first on any other node.
        self._nodes = count_nodes(spec)
        if self._nodes == 1:
            self.start(None)

    def offer_nodes(self) -> Nodes | None:
        """Where a server that spans nodes would meet, if this were its first worker."""
        if self._nodes == 1:
            return None
        host = os.environ["TREADLE_HOST"]
        with listen(host) as one, listen(host) as other:
            return Nodes(self._nodes, 0, host, (one.getsockname()[1], other.getsockname()[1]))

    def start(self, nodes: Nodes | None) -> None:
        server = start_server(self._spec, self._source, self.device, nodes)
        if nodes and nodes.rank:
            self._part = server
        elif server:
            self.server = server
            detokenize = functools.partial(verbatim, self._source.tokenizer)
            self.engine = ServerEngine(server.api, detokenize, routed_layers(self._skeleton))

    def check_part(self, lost: bool = False) -> None:
        """Raises if this node's part of a server has ended. Once it has served, it counts as `lost`."""
        if self._part and self._part.process and (status := self._part.process.status) is not None:
            host = os.environ["TREADLE_HOST"]
            message = f"The server's part on {host} ended, with exit status {status}.\n{self._part.close()}"
            raise WorkerLost(message, set()) if lost else RunError(message)

    @contextlib.asynccontextmanager
    async def _watching(self) -> AsyncIterator[None]:
        """A server that has gone is a lost worker, which is replaced like any other."""
        try:
            yield
        except Unreachable as error:
            assert self.server is not None
            log = await asyncio.to_thread(self.server.close)
            raise WorkerLost(f"{error}\n{log}".strip(), set()) from None


class ServerReplica(ServerWorker, Replica, StagingReceiver):
    engine: ServerEngine

    def __init__(self, spec: EngineSpec) -> None:
        ServerWorker.__init__(self, spec)
        Replica.__init__(self, spec.synced, spec.drain)
        self._probe: Turn | None = None
        self._staging: StagingBuffer | None = None
        self._last_ping = 0.0

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> tuple[Ended, int | None]:
        assert self.server is not None
        async with self._watching():
            ended, passes = await super().exchange(requests, aborts)
            for outcome in ended.values():
                if isinstance(outcome, Unreachable):
                    raise outcome
            if self.server.serving and time.monotonic() - self._last_ping > PING_SECONDS:
                await self.server.api.load(timeout=self._spec.silence)
                self._last_ping = time.monotonic()
        return ended, passes

    async def status(self) -> dict[str, Any]:
        assert self.server is not None
        status = await super().status() | {"url": self.server.api.http.url}
        try:
            return status | {"load": await self.server.api.load(PING_SECONDS)} if self.state == "up" else status
        except RunError:
            return status | {"state": "down"}

    async def flush(self) -> None:
        async with self._watching():
            await super().flush()

    async def pause(self, drain: float | None = None) -> None:
        self.check_part(lost=True)
        if self.server:
            async with self._watching():
                await super().pause(drain)
                await self.server.pause()

    async def release(self, level: int) -> None:
        await super().release(level)
        if self.server:
            async with self._watching():
                await self.server.sleep(level)

    async def wake_weights(self) -> None:
        if self.server:
            async with self._watching():
                await self.server.wake_weights()

    async def resume(self, version: int) -> None:
        self._require(version)
        if self.server:
            async with self._watching():
                await self.server.wake()
                await self.server.check(self.engine, self._probe)
                await super().resume(version)

    def expect(self, probe: Turn) -> None:
        self._probe = probe

    def accept(self, specs: Sequence[Spec], settings: TransferSettings, ticket: Any, rank: int, ends: int) -> Any:
        """Returns the ticket of the staging buffer."""
        self._staging = self._staging or StagingBuffer(settings.size, self.device)
        super().accept(specs, settings, ticket, rank, ends)
        return self._staging.ticket

    def targets(self, specs: Sequence[Spec], settings: TransferSettings) -> Mapping[str, WeightSlice]:
        """A server takes only whole tensors. So for a delta sync, they go to a copy of the model on the host."""
        assert self._staging is not None
        model, room = [spec for spec in specs if not spec.adapter], self._staging.bytes
        parts = checkpoint_parts(self._skeleton).values()
        check_names(model, {part.name: part.geometry[0] for group in parts for part in group})
        self._places = [
            {it.spec.name: WeightSlice.whole(it.inside(room).view(it.spec.shape)) for it in bucket}
            for bucket in settings.cut(model)
        ]
        staged = {name: place for places in self._places for name, place in places.items()}
        self.reuses_targets = not settings.delta
        self._host = HostWeights(self._skeleton, specs, settings.adapters, self.device) if settings.delta else None
        if self._host:
            self._host.keep(staged)
        return self._host.targets if self._host else staged

    async def arrived(self, number: int) -> None:
        if not self._host:
            await self.hand_over(number)

    async def install(self) -> None:
        if self._host:
            for number, places in enumerate(self._places):
                await compute(self._host.copy_to, places)
                await compute(synchronize, self.device)
                await self.hand_over(number)
            self._host.forget_merged()

    async def load(self, number: int, tickets: Sequence[dict[str, Any]]) -> None:
        if self.server:
            async with self._watching():
                bucket = _describe(self._buckets[number], tickets)
                await self.server.update(bucket, first=number == 0, last=number == len(self._places) - 1)

    async def reload(self, folder: Path, version: int) -> None:
        assert self.server is not None
        async with self._watching():
            await self.server.api.reload(folder)
        self.verified = version


class ServerScorer(ServerWorker):
    def __init__(self, spec: EngineSpec) -> None:
        self._temperature = spec.temperature
        super().__init__(replace(spec, temperature=1))

    def start(self, nodes: Nodes | None) -> None:
        super().start(nodes)
        asyncio.run(self._rest())

    async def score(self, turns: Sequence[Turn], ask: HeadOutputs, role: str | None) -> Scores[NDArray[Any]] | None:
        """At a temperature other than 1, `at_ids` are right only up to a constant, so they must be renormalised."""
        if self.server is None:
            return None
        async with self._watching():
            await self.server.wake()
            scores = await self.engine.score(turns, ask.top_k)
            await self._rest()
        return scores if scores.at_ids is None else replace(scores, at_ids=scores.at_ids / self._temperature)

    async def _rest(self) -> None:
        if self.server and self.server.api.launch.spec.sleeps:
            await self.server.sleep(1)


class StagingBuffer:
    def __init__(self, size: int, device: torch.device) -> None:
        self.ticket: dict[str, Any] = {
            "name": secrets.token_hex(8),
            "size": size,
            "node": os.environ.get("GROUP_RANK", "0"),
        }
        if device.type == "cuda":
            self.bytes = shareable(size, device=device)
            handle = reduce_tensor(self.bytes)[1][7:]  # What `rebuild_cuda_tensor` takes after the device.
            self.ticket["gpu"] = gpu_uuid(device)
            self.ticket["handle"] = [value.hex() if isinstance(value, bytes) else value for value in handle]
        else:
            buffer = SharedBuffer(size, device)
            self.bytes = buffer.bytes
            self.ticket["path"] = f"/proc/{os.getpid()}/fd/{buffer.descriptor}"


def _describe(pieces: Sequence[Piece], tickets: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For `treadle_bucket`. Each piece is a whole tensor."""
    rows = [
        (it.spec.name, str(it.spec.dtype).removeprefix("torch."), it.spec.shape, it.offset, it.end) for it in pieces
    ]
    return {"tickets": list(tickets), "tensors": rows}
