"""A replica's side of the fleet's messages, whatever its engine."""

import asyncio
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from treadle.accelerator.device import pick_dtype, prepare_device, release_device_memory
from treadle.accelerator.offload import Offload
from treadle.chat.tokenizer import verbatim
from treadle.compat.transformers import parallelize
from treadle.config import Config
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.errors import InputError, RunError
from treadle.model.loading import load_policy
from treadle.model.names import boxes, checkpoint_parts, stored_tensors
from treadle.model.source import find_model
from treadle.protocols import Engine
from treadle.records import Request, Turn
from treadle.runtime.host import compute_thread
from treadle.weight_sync.endpoints import WeightReceiver, WeightSlice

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


class Replica(WeightReceiver):
    def __init__(self, config: Config, longest: int, synced: bool = True) -> None:
        """Unless it is `synced`, the weights that it loads are version 0."""
        self.verified = None if synced else 0
        source, self.device = find_model(config.model, config.trust_remote_code), prepare_device()
        mesh = _tensor_mesh(config.rollout.tensor, self.device)
        split = functools.partial(parallelize, tensor=mesh, expert=mesh) if mesh else None
        self.policy = load_policy(source, pick_dtype(config.precision, self.device), self.device, split)
        detokenize = functools.partial(verbatim, source.tokenizer)
        # It serves nothing until the first sync, since the checkpoint need not be what the trainer holds.
        experts = config.algorithm.router_replay == "r3"
        self.engine = BuiltinEngine(self.policy, detokenize, config.rollout, longest, compute_thread, None, experts)
        if mesh:
            self.engine.in_lockstep(mesh.get_group())
        self._weights = Offload(keep=False)
        self._exchange = Exchange(self.engine)

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> tuple[Ended, int | None]:
        """Also returns the passes so far, as a sign of progress."""
        return await self._exchange.exchange(requests, aborts), self.engine.passes if self._exchange.up else None

    async def status(self) -> dict[str, Any]:
        return self._exchange.status()

    async def flush(self) -> None:
        await self.engine.flush()

    async def pause(self, drain: float = 0) -> None:
        await self._exchange.pause()
        await self.engine.hold(drain)

    def release(self, level: int) -> None:
        """After `pause`, which drops the cache. Level 2 drops the weights too."""
        self._exchange.state = "down"
        if level == 2:
            self.verified = None
            self._weights.release(self.policy.parameters())
        release_device_memory(self.device)

    def wake_weights(self) -> None:
        self._weights.restore()

    async def resume(self, version: int) -> None:
        if self.verified != version:
            raise RunError(f"The engine was told to serve version {version} of the weights, which it does not hold.")
        await self.engine.serve(version)
        self._exchange.resume(version)

    def targets(self) -> Mapping[str, WeightSlice]:
        parts = checkpoint_parts(self.policy.model)
        held = {part.name: box for part, box in boxes(stored_tensors(self.policy.model), parts)}
        return {
            part.name: WeightSlice(part.geometry[0], *held.get(part.name, ()))
            for group in parts.values()
            for part in group
        }


def _tensor_mesh(degree: int, device: torch.device) -> DeviceMesh | None:
    if degree == 1:
        return None
    if (here := int(os.environ["LOCAL_WORLD_SIZE"])) % degree:
        raise InputError(
            f"rollout.tensor needs {degree} devices on one node, and a node has {here}. Set rollout.nodes."
        )
    return init_device_mesh(device.type, (dist.get_world_size() // degree, degree), mesh_dim_names=("replica", "tp"))[
        "tp"
    ]
