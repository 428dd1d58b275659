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

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.device import gpu_uuid, pick_device
from treadle.accelerator.transfers import SharedBuffer, shareable
from treadle.chat.tokenizer import verbatim
from treadle.config import Config
from treadle.engines.replica import Ended, Exchange
from treadle.engines.servers.api import Unreachable
from treadle.engines.servers.engine import ServerEngine
from treadle.engines.servers.server import Server, start_server
from treadle.errors import RunError, WorkerLost
from treadle.model.loading import empty_model
from treadle.model.names import checkpoint_parts
from treadle.model.routing import routed_layers
from treadle.model.source import find_model
from treadle.records import HeadOutputs, Request, Scores, Turn
from treadle.weight_sync.buckets import Piece, Spec
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.endpoints import WeightReceiver, WeightSlice, check_names

PULSE_SECONDS = 2


class ServerWorker:
    """What a rollout replica and a teacher have in common."""

    def __init__(self, config: Config, longest: int, role: str, model: str, synced: bool = False) -> None:
        self.device = pick_device()
        self._config = config
        source = find_model(model, config.trust_remote_code)
        self._skeleton = empty_model(source, torch.float32)
        self.server: Server | None = start_server(config, role, source, longest, self.device, synced)
        if self.server:
            detokenize = functools.partial(verbatim, source.tokenizer)
            self.engine = ServerEngine(self.server.api, detokenize, routed_layers(self._skeleton))

    @contextlib.asynccontextmanager
    async def _minding(self) -> AsyncIterator[None]:
        """A server that has gone is a lost worker, which is replaced like any other."""
        try:
            yield
        except Unreachable as error:
            assert self.server is not None
            raise WorkerLost(f"{error}\n{await asyncio.to_thread(self.server.close)}".strip(), set()) from None


class ServerReplica(ServerWorker, WeightReceiver):
    reuses_targets = True

    def __init__(self, config: Config, longest: int, synced: bool = True) -> None:
        super().__init__(config, longest, "rollout", config.model, synced)
        self.verified = None if synced else 0
        self._probe: Turn | None = None
        if self.server:
            self._exchange = Exchange(self.engine)
        self._staging: StagingBuffer | None = None
        self._pulse = 0.0

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> tuple[Ended, int | None]:
        assert self.server is not None
        async with self._minding():
            ended = await self._exchange.exchange(requests, aborts)
            if gone := next((it for it in ended.values() if isinstance(it, Unreachable)), None):
                raise gone
            if self.server.serving and time.monotonic() - self._pulse > PULSE_SECONDS:
                await self.server.api.load(timeout=self._config.recovery.silence)
                self._pulse = time.monotonic()
        return ended, self.engine.passes if self._exchange.up else None

    async def status(self) -> dict[str, Any]:
        assert self.server is not None
        status = self._exchange.status() | {"url": self.server.api.http.url}
        try:
            return status | {"load": await self.server.api.load(PULSE_SECONDS)} if self._exchange.up else status
        except RunError:
            return status | {"state": "down"}

    async def flush(self) -> None:
        async with self._minding():
            await self.engine.flush()

    async def pause(self, drain: float = 0) -> None:
        if self.server:
            async with self._minding():
                await self._exchange.pause()
                await self.engine.hold(drain)
                await self.server.pause()

    async def release(self, level: int) -> None:
        self.verified = None if level == 2 else self.verified
        if self.server:
            async with self._minding():
                self._exchange.state = "down"
                await self.server.sleep(level)

    async def wake_weights(self) -> None:
        if self.server:
            async with self._minding():
                await self.server.wake_weights()

    async def resume(self, version: int) -> None:
        if self.verified != version:
            raise RunError(f"The engine was told to serve version {version} of the weights, which it does not hold.")
        if self.server:
            async with self._minding():
                await self.server.wake()
                if probe := self._probe:
                    _check_probe(probe, (await self.engine.score([probe], 0)).logprob, self.server.exact)
                    await self.server.check_tempering(probe.context)
                await self.engine.serve(version)
                self._exchange.resume(version)

    def expect(self, probe: Turn) -> None:
        """Tokens with the trainer's log-probabilities, at a temperature of 1."""
        self._probe = probe

    def accept(self, specs: Sequence[Spec], route: TransferSettings, ticket: Any, rank: int, ends: int) -> Any:
        """Returns the ticket of the staging buffer."""
        parts = checkpoint_parts(self._skeleton).values()
        check_names(specs, {part.name: part.geometry[0] for group in parts for part in group})
        self._staging = self._staging or StagingBuffer(route.room or route.bucket_bytes, self.device)
        self._buckets = route.cut(specs)
        super().accept(specs, route, ticket, rank, ends)
        return self._staging.ticket

    def targets(self) -> Mapping[str, WeightSlice]:
        assert self._staging is not None
        room = self._staging.bytes
        return {
            it.spec.name: WeightSlice.whole(it.inside(room).view(it.spec.shape))
            for bucket in self._buckets
            for it in bucket
        }

    async def load(self, number: int, tickets: Sequence[dict[str, Any]]) -> None:
        """Once every device has received the bucket."""
        if self.server:
            async with self._minding():
                bucket = _describe(self._buckets[number], tickets)
                await self.server.update(bucket, first=number == 0, last=number == len(self._buckets) - 1)

    async def reload(self, folder: Path, version: int) -> None:
        assert self.server is not None
        async with self._minding():
            await self.server.api.reload(folder)
        self.verified = version


def _check_probe(probe: Turn, found: NDArray[np.float32], exact: bool) -> None:
    """A server takes a tensor under a name that it does not know, and says nothing. It then computes something else."""
    gaps = np.abs(found - np.array(probe.logprobs))
    # In bf16, rounding alone can send a token to another expert, so the typical token decides.
    gap, limit = (gaps.mean(), 2e-3) if exact else (np.median(gaps), 0.15)
    if not gap < limit:
        raise RunError(
            f"After the sync, the server's log-probabilities are {gap:.2g} from the trainer's, and rounding explains "
            f"{limit:g}. It did not load every weight, or does not compute this model as transformers does."
        )


class ServerTeacher(ServerWorker):
    def __init__(self, config: Config, longest: int) -> None:
        assert config.teacher is not None
        super().__init__(config, longest, "teacher", config.teacher.model)
        asyncio.run(self._rest())

    async def score(self, turns: Sequence[Turn], ask: HeadOutputs, model: str) -> Scores[NDArray[Any]] | None:
        """At a temperature other than 1, `at_ids` are right only up to a constant, so they must be renormalised."""
        if self.server is None:
            return None
        async with self._minding():
            await self.server.wake()
            scores = await self.engine.score(turns, ask.top_k)
            await self._rest()
        temperature = self._config.sampling.temperature
        return scores if scores.at_ids is None else replace(scores, at_ids=scores.at_ids / temperature)

    async def _rest(self) -> None:
        if self.server and self.server.api.launch.sleeps:
            await self.server.sleep(1)


class StagingBuffer:
    def __init__(self, size: int, device: torch.device) -> None:
        self.ticket: dict[str, Any] = {"name": secrets.token_hex(8), "size": size}
        if device.type == "cuda":
            self.bytes = shareable(size, device=device)
            handle = reduce_tensor(self.bytes)[1][7:]  # What `rebuild_cuda_tensor` takes after the device.
            self.ticket["gpu"] = gpu_uuid(device)
            self.ticket["handle"] = [value.hex() if isinstance(value, bytes) else value for value in handle]
        else:
            self.bytes = (buffer := SharedBuffer(size, device)).bytes
            self.ticket["path"] = f"/proc/{os.getpid()}/fd/{buffer.descriptor}"


def _describe(pieces: Sequence[Piece], tickets: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For `treadle_bucket`. Each piece is a whole tensor."""
    rows = [
        (it.spec.name, str(it.spec.dtype).removeprefix("torch."), it.spec.shape, it.offset, it.end) for it in pieces
    ]
    return {"tickets": list(tickets), "tensors": rows}
