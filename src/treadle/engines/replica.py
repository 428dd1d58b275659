"""The worker that holds one replica of the engine: what every kind has in common, and the built-in kind."""

import asyncio
import functools
import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from treadle.accelerator.device import pick_dtype, prepare_device, release_device_memory
from treadle.accelerator.transfers import Offload
from treadle.chat.tokenizer import verbatim
from treadle.compat.transformers import parallelize
from treadle.config.roles import EngineConfig, ModelSpec, RolloutConfig
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.host_weights import HostWeights
from treadle.errors import InputError, RunError
from treadle.model.loading import find_model, load_policy
from treadle.model.names import boxes, checkpoint_parts, is_divided, stored_tensors
from treadle.model.policy import Policy
from treadle.model.shards import load_split_policy
from treadle.protocols import Engine
from treadle.records import Request, Turn
from treadle.runtime.host import compute, compute_thread
from treadle.weight_sync.buckets import Spec, WeightSlice
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.receiver import WeightReceiver

POLL_SECONDS = 0.1  # The longest that a new request or an abort waits for its turn to be sent.

Ended = dict[str, Turn | BaseException]


@dataclass(frozen=True)
class EngineSpec:
    """All that an engine's worker is told of the run."""

    name: str  # Of its role.
    key: str  # Of that role's section, for messages.
    section: EngineConfig
    model: ModelSpec
    longest: int  # The most tokens that a request is expected to have.
    context: int  # The most that the model can take.
    sleeps: bool
    synced: bool  # Its weights come from the trainer. Otherwise those that it loads are version 0.
    temperature: float
    top_k: int  # As a scorer.
    experts: bool  # Whether turns hold their routing.
    logs: Path
    timeout: float
    silence: float

    @property
    def drain(self) -> float:
        return self.section.drain if isinstance(self.section, RolloutConfig) else 0


class PausableEngine(Engine, Protocol):
    passes: int  # It grows for as long as the engine makes progress.

    async def hold(self, drain: float = 0) -> None: ...

    async def serve(self, version: int) -> None: ...


class Replica(WeightReceiver):
    """Takes the router's requests, and serves only weights that have been verified."""

    engine: PausableEngine

    def __init__(self, synced: bool, drain: float = 0) -> None:
        self._drain = drain
        self.verified = None if synced else 0
        self.state = "starting"  # Unless it is up, new requests wait here, since the engine would refuse them.
        self._version: int | None = None
        self._running: dict[asyncio.Task[Turn], str] = {}
        self._held: dict[str, Request] = {}

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> tuple[Ended, int | None]:
        """The requests join together. After a short wait it returns what has ended and, if it is up, its passes."""
        self._held |= {request.id: request for request in requests}
        if self.state == "up":
            self._running |= {asyncio.create_task(self.engine.generate(it)): it.id for it in self._held.values()}
            self._held = {}
            await asyncio.sleep(0)  # So that the engine knows them before any is aborted.
        ended: Ended = {}
        for request_id in aborts:
            if request_id in self._held:
                ended[request_id] = Turn(self._held.pop(request_id).context, (), (), (), "abort")
            await self.engine.abort(request_id)
        if self._running:
            await asyncio.wait(self._running, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        elif not ended:
            await asyncio.sleep(POLL_SECONDS)
        for task in [task for task in self._running if task.done()]:
            ended[self._running.pop(task)] = task.exception() or task.result()
        return ended, self.engine.passes if self.state == "up" else None

    async def status(self) -> dict[str, Any]:
        """Fields of a `Service`, or a list of such under `members`."""
        return {"state": self.state, "version": self._version}

    async def flush(self) -> None:
        await self.engine.flush()

    async def pause(self, drain: float | None = None) -> None:
        self.state = "starting" if self._version is None else "draining"
        await asyncio.sleep(0)  # Those that have just been let through reach the engine first.
        await self.engine.hold(self._drain if drain is None else drain)

    async def release(self, level: int) -> None:
        """After `pause`, give up the cache's memory. Level 2 gives up the weights too."""
        self.state = "down"
        if level == 2:
            self.verified = None

    @abstractmethod
    async def wake_weights(self) -> None:
        """Take back the weights' memory, for a sync."""

    async def resume(self, version: int) -> None:
        self._require(version)
        await self.engine.serve(version)
        self.state, self._version = "up", version

    def _require(self, version: int) -> None:
        if self.verified != version:
            raise RunError(f"The engine was told to serve version {version} of the weights, which it does not hold.")


def builtin_engine(spec: EngineSpec, executor: Executor, policy: Policy | None = None) -> BuiltinEngine:
    """It loads the model, unless it is given a `policy` to share. It serves nothing until it is told a version."""
    assert isinstance(spec.section, RolloutConfig)
    source = find_model(spec.model.name, spec.model.trust_remote_code)
    mesh = None
    if policy is None:
        device = prepare_device()
        mesh = _tensor_mesh(spec.section.tensor, device)
        dtype = pick_dtype(spec.model.precision, device)
        if mesh:
            policy = load_split_policy(source, dtype, device, functools.partial(parallelize, tensor=mesh, expert=mesh))
        else:
            policy = load_policy(source, dtype, device)
    detokenize = functools.partial(verbatim, source.tokenizer)
    engine = BuiltinEngine(
        policy, detokenize, spec.section, spec.longest, executor, None, spec.experts, spec.context, source.tokenizer
    )
    if mesh:
        engine.in_lockstep(mesh.get_group())
    return engine


class BuiltinReplica(Replica):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec.synced, spec.drain)
        self.engine = engine = builtin_engine(spec, compute_thread)
        self.policy = engine.policy
        self.device = engine.policy.device
        self._weights = Offload(keep=False)
        self._host: HostWeights | None = None

    async def release(self, level: int) -> None:
        await super().release(level)
        if level == 2:
            await compute(self._weights.release, self.policy.parameters())
        await compute(release_device_memory, self.device)

    async def wake_weights(self) -> None:
        await compute(self._weights.restore)

    def targets(self, specs: Sequence[Spec], settings: TransferSettings) -> Mapping[str, WeightSlice]:
        """The model's own tensors, except that the base of each adapter is kept on the host."""
        tensors, parts = stored_tensors(self.policy.model), checkpoint_parts(self.policy.model)
        held = {part.name: box for part, box in boxes(tensors, parts)}
        own = {}
        for name, group in parts.items():
            for part in group:
                offsets, view = held.get(part.name, ((), None))
                own[part.name] = WeightSlice(part.geometry[0], offsets, view, is_divided(tensors[name]))
        if not settings.adapters:
            return own
        self._host = HostWeights(self.policy.model, specs, settings.adapters, self.device)
        self._adapted = {name: own[name] for name in self._host.adapted}
        self._host.keep(self._adapted)
        return own | self._host.targets

    async def install(self) -> None:
        if self._host:
            await compute(self._host.copy_to, self._adapted)
            self._host.forget_merged()


def _tensor_mesh(degree: int, device: torch.device) -> DeviceMesh | None:
    if degree == 1:
        return None
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    if here % degree:
        raise InputError(
            f"rollout.tensor needs {degree} devices on one node, and a node has {here}. Set rollout.nodes."
        )
    shape = (dist.get_world_size() // degree, degree)
    return init_device_mesh(device.type, shape, mesh_dim_names=("replica", "tp"))["tp"]
