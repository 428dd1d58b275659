"""From rows of the table of roles to running parts. `train`, `eval` and `serve` all start theirs here.

First comes which class each kind of role runs as and what its workers are told, and then `start_roles`.
"""

import functools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from treadle.compat.glibc import keep_freed_memory
from treadle.config import Config
from treadle.config.learned import JudgeConfig
from treadle.config.roles import EngineConfig, ModelSpec, Role, TrainConfig
from treadle.engines.builtin.engine import SharedEngine
from treadle.engines.graders import ClassifierReplica, JudgeReplica
from treadle.engines.replica import BuiltinReplica, EngineSpec, builtin_engine
from treadle.engines.router import ReplicaRouter
from treadle.launch.inputs import Inputs, Lengths
from treadle.launch.placement import pool_requests
from treadle.launch.plan import fit, settings
from treadle.launch.plan.sizes import Machine, this_machine
from treadle.model.loading import describe
from treadle.protocols import Replicas, Scorer, WeightSync
from treadle.runs.pinned import is_pinned
from treadle.runs.sharing import SharedFolderCheck
from treadle.runtime.in_process import InProcess
from treadle.runtime.torchrun import Torchrun
from treadle.runtime.workers import Pool, Restarts, Runtime, WorkerGroup
from treadle.system.threads import Background
from treadle.system.urls import Url
from treadle.trainer.client import RemoteScorer, RemoteTrainer, SleepingTrainer
from treadle.trainer.megatron import start as megatron
from treadle.trainer.rank import Rank, TrainerSpec
from treadle.trainer.torch.rank import ScorerReplica, TrainerRank, start_rank
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.driver import FolderTransfer, RemoteSync, Transfer, make_probe
from treadle.weight_sync.transfer import BucketTransfer, StagedTransfer

log = logging.getLogger(__name__)

MANY_DEVICES = 64  # From here on, page faults in a batch's arrays would be much of the driver's time.


def start_workers(
    config: Config, name: str, pool: Pool, lengths: Lengths, steps: int, check: SharedFolderCheck | None
) -> WorkerGroup[Any]:
    """They load nothing until the group is made `ready`, so all roles' processes can start together."""
    role = config.role_table[name]
    trains = role.section if isinstance(role.section, TrainConfig) else None
    make, *args = _worker(config, name, lengths, steps)
    # Workers that are in no process group can be replaced one by one.
    joined = trains or (name not in config.servers and role.section.tensor > 1)
    group = pool.start(
        functools.partial(check.before, bool(trains), make) if check else make,
        *args,
        role=name,
        backend="auto" if joined else None,
        timeout=config.ray.timeout,
        silence=config.recovery.silence,
        wait=False,
        environment=megatron.environment(trains) if trains else {},
    )
    group.span = role.section.span
    group.stages = trains.pipeline if trains else 1
    return group


def _ready(config: Config, group: WorkerGroup[Any], ranks: Sequence[int] | None = None) -> WorkerGroup[Any]:
    """Of a role that may have servers. `ranks` are those that have been replaced, if not all are new."""
    group.ready()
    if group.role in config.servers and group.span > 1:
        from treadle.engines.servers.nodes import start_across_nodes

        start_across_nodes(config.role_table[group.role].key, group, ranks or range(group.size))
    return group


def _worker(config: Config, name: str, lengths: Lengths, steps: int) -> tuple[Callable[..., Any], *tuple[Any, ...]]:
    """What makes the worker, and its arguments."""
    role = config.role_table[name]
    if role.kind == "trains":
        on_torch = start_rank if config.distributed else TrainerRank
        trainer = trainer_spec(config, steps, name)
        return megatron.start_rank if trainer.train.backend == "megatron" else on_torch, trainer
    if isinstance(role.section, JudgeConfig):
        return JudgeReplica, model_spec(config, name), config.sleeps(role), role.section.cache_tokens
    if role.kind == "grades":
        return ClassifierReplica, model_spec(config, name), config.sleeps(role)
    spec = engine_spec(config, name, lengths, synced=steps > 0 and role.kind == "generates")
    if name in config.servers:
        from treadle.engines.servers.fleet import FleetReplica
        from treadle.engines.servers.replica import ServerReplica, ServerScorer  # These need an extra.

        if spec.section.fleet:
            return FleetReplica, spec, spec.section.fleet
        return ServerReplica if role.kind == "generates" else ServerScorer, spec
    if role.kind == "generates":
        return BuiltinReplica, spec
    return ScorerReplica, spec.model, config.train, spec.temperature, spec.sleeps


def model_spec(config: Config, name: str) -> ModelSpec:
    role = config.portable.role_table[name]
    return ModelSpec(role.model, config.trusts(role), config.precision, role.scalar)


def trainer_spec(config: Config, steps: int, name: str | None = None) -> TrainerSpec:
    """The policy's, unless another role is named. Only that holds frozen models and replays routing."""
    role = config.role_table[name or config.trainer.name]
    assert isinstance(role.section, TrainConfig)
    is_policy = role == config.trainer
    inside = [it for it in config.portable.roles_that("scores") if is_policy and not it.section.workers]
    init = role.section.lora.init if role.section.lora else None
    return TrainerSpec(
        model=model_spec(config, role.name),
        train=role.section,
        optimizer=getattr(role.section, "optimizer", config.optimizer),
        steps=steps,
        seed=config.seed,
        temperature=config.sampling.temperature,
        replays_routing=is_policy and config.algorithm.router_replay != "none",
        # One with no model of its own is the model that the run starts from, so it has the first adapter too.
        frozen={it.name: (init if it.model_key == role.model_key else None) or it.model for it in inside},
        export_dtype=config.export.dtype,
    )


def engine_spec(config: Config, name: str, lengths: Lengths, synced: bool) -> EngineSpec:
    role = config.portable.role_table[name]
    assert isinstance(role.section, EngineConfig)
    return EngineSpec(
        name=name,
        key=role.key,
        section=role.section,
        model=model_spec(config, name),
        longest=lengths.expected,
        context=lengths.limit,
        sleeps=config.sleeps(role),
        synced=synced,
        temperature=config.sampling.temperature,
        top_k=role.top_k or 0,
        experts=role.kind == "generates" and config.algorithm.router_replay == "r3",
        logs=Path(config.portable.output_dir) / "logs",
        timeout=config.ray.timeout,
        silence=config.recovery.silence,
    )


@dataclass
class Roles:
    """The running parts. Those that were not asked for are None."""

    background: Background  # The event loop that the engine is called on.
    trainer: RemoteTrainer | None = None
    other_trainers: dict[str, RemoteTrainer] = field(default_factory=dict)  # By role, beside the policy's.
    scorers: dict[str, Scorer] = field(default_factory=dict)
    engine: Replicas | None = None
    weight_sync: WeightSync | None = None  # Its first `publish` makes the engine serve.
    groups: dict[str, WorkerGroup[Any]] = field(default_factory=dict)  # By role.
    facts: dict[str, Any] = field(default_factory=dict)  # What was chosen for the run, beyond its config.
    share_folder: bool = True  # Whether the trainer's first rank sees the run's folder.


def start_roles(
    config: Config,
    wanted: Sequence[Role],
    lengths: Lengths,
    restarts: Restarts,
    stack: ExitStack,
    training: Inputs | None = None,
) -> Roles:
    """A trainer needs the `training` inputs. Closing the stack stops everything."""
    roles = Roles(stack.enter_context(closing(Background())))
    placed = [role for role in wanted if role.section.workers]
    launcher = config.launcher_for([role.name for role in placed])
    distributed = launcher != "embedded"
    folder = Path(config.portable.output_dir)
    stack.callback(shutil.rmtree, folder / "sync", ignore_errors=True)
    check = stack.enter_context(closing(_folder_check(config, folder))) if training and distributed else None
    pools = _reserve(config, placed, stack.enter_context(closing(_runtime(config, launcher))))
    if training:
        config = fit(config, training, _machine(config, pools) if distributed else this_machine(config.precision, 1))
    if training and config.devices >= MANY_DEVICES:
        keep_freed_memory()
    steps = training.data.steps if training else 0
    for role in placed:
        if distributed or role.kind != "generates":  # In one process, the engine reads the trainer's own tensors.
            roles.groups[role.name] = start_workers(config, role.name, pools[role.name], lengths, steps, check)
    for role in wanted:  # Scorers load first and engines last, since each that sleeps leaves its devices to the next.
        if role.kind == "grades":
            roles.groups[role.name].ready()
        elif role.kind == "scores":
            own = roles.groups.get(role.name)
            roles.scorers[role.name] = RemoteScorer(
                _ready(config, own) if own else roles.groups[config.trainer.name], role.name
            )
    if training:
        for role in config.roles_that("trains")[1:]:
            roles.other_trainers[role.name] = _other_trainer(
                roles.groups[role.name], distributed and config.sleeps(role)
            )
        ranks = roles.groups[config.trainer.name].ready()
        roles.trainer = RemoteTrainer(ranks)
        roles.share_folder = not (check and config.checkpoint.to) or ranks.run(check.seen)[0]
        roles.facts = {"runtime": launcher, **ranks.call(Rank.facts)[0], **settings(config)}
        if distributed and config.sleeps(config.trainer):
            ranks.call(Rank.sleep)
    for role in placed:
        if role.kind == "generates" and distributed:
            _connect_replicas(config, _ready(config, roles.groups[role.name]), roles, training, restarts, stack)
        elif role.kind == "generates":
            policy = roles.trainer.ranks.run(_policy_of)[0] if roles.trainer else None
            engine = builtin_engine(engine_spec(config, role.name, lengths, bool(training)), roles.background, policy)
            roles.engine = roles.weight_sync = SharedEngine(engine, roles.background, config.rollout.drain)
    stack.callback(roles.background.cancel_all)  # While what its tasks talk to is still there.
    return roles


def _folder_check(config: Config, folder: Path) -> SharedFolderCheck:
    if not config.checkpoint.to:
        return SharedFolderCheck(folder)
    adapters = [getattr(getattr(role.section, "lora", None), "init", None) or "" for role in config.namings]
    need = None
    if any(map(is_pinned, [*adapters, *(role.model for role in config.namings)])):
        need = "the workers load a model from its pinned/"
    elif config.sync.transport == "disk" or config.rollout.urls:
        need = "the weights reach the engines through it"
    return SharedFolderCheck(folder, Url.parse(config.checkpoint.to), need)


def _other_trainer(ranks: WorkerGroup[Rank], sleeps: bool) -> RemoteTrainer:
    if not sleeps:
        return RemoteTrainer(ranks.ready())
    ranks.ready().call(Rank.sleep)
    return SleepingTrainer(ranks)


def _runtime(config: Config, launcher: str) -> Runtime:
    if launcher == "embedded":
        return InProcess()
    if launcher == "torchrun":
        return Torchrun(config.ray.device)
    from treadle.runtime.ray import Cluster  # Ray takes a second to import.

    return Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait)


def _reserve(config: Config, placed: Sequence[Role], runtime: Runtime) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for ask in pool_requests(config, placed):
        pools |= dict.fromkeys(ask.roles, runtime.reserve(ask.devices, ask.nodes, ask.name, cpu=ask.attached))
    return pools


def _machine(config: Config, pools: dict[str, Pool]) -> Machine:
    """Workers are asked, since the driver may have no GPU. If their devices differ, the smallest counts."""
    if not pools[config.trainer.name].gpu:
        here = this_machine(config.precision, config.devices, torch.device("cpu"))
        return replace(here, memory=sys.maxsize) if config.joins_a_cluster else here  # It says nothing of the others.
    asked = [pool for pool in dict.fromkeys([pools[config.trainer.name], *pools.values()]) if pool.gpu]
    groups = [pool.start(this_machine, config.precision, 1, role="planner", backend=None, wait=False) for pool in asked]
    machines = [group.ready().run(_with_node_devices) for group in groups]
    for group in groups:
        group.close()
    least = min(machine.memory for some in machines for machine in some)
    return replace(machines[0][0], memory=least, host_memory=min(it.host_memory for it in machines[0]))


def _with_node_devices(machine: Machine) -> Machine:
    return replace(machine, node_devices=int(os.environ["LOCAL_WORLD_SIZE"]))


def _policy_of(rank: Any) -> Any:
    return rank.policy


def _connect_replicas(
    config: Config,
    engines: WorkerGroup[Any],
    roles: Roles,
    training: Inputs | None,
    restarts: Restarts,
    stack: ExitStack,
) -> None:
    connect, sleeping = None, None
    if roles.trainer and training:
        usual = "shared" if config.colocated else "broadcast"
        usual = "disk" if config.rollout.urls else usual
        channel = roles.facts["sync"] = usual if config.sync.transport == "auto" else config.sync.transport
        folder = Path(config.portable.output_dir) / "sync"
        route = TransferSettings(channel, config.sync.bucket_bytes(roles.facts["device"]), folder, config.ray.timeout)
        if _sends_deltas(config, roles.facts["precision"]):
            route = replace(route, delta=True, adapters=config.train.lora)
        connect = _transfer(config, training, roles.trainer, engines, route)
        sleeping = roles.trainer.ranks if config.sleep_level else None
    ready = functools.partial(_ready, config, engines)
    sync = stack.enter_context(closing(RemoteSync(engines, connect, sleeping, config.sleep_level, restarts, ready)))
    roles.engine, roles.weight_sync = ReplicaRouter(engines, sync.recover), sync


def _sends_deltas(config: Config, precision: str) -> bool:
    if config.sync.delta is True and config.sleep_level == 2:
        log.warning("sync.delta saves nothing here: at rollout.sleep_level 2 an engine keeps no weights to change.")
    return config.sends_deltas(half_precision=precision != "fp32")


def _transfer(
    config: Config, inputs: Inputs, trainer: RemoteTrainer, engines: WorkerGroup[Any], route: TransferSettings
) -> Callable[[], Transfer]:
    if config.rollout.engine == "builtin":
        return functools.partial(BucketTransfer, trainer.ranks, engines, route)
    probe = make_probe(trainer, inputs.first.ids)
    if config.rollout.urls:
        files = describe(inputs.source)
        return functools.partial(FolderTransfer, trainer, engines, route.folder / "model", files, probe)
    return functools.partial(StagedTransfer, trainer.ranks, engines, route, probe)
