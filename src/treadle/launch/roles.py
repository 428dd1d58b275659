"""From rows of the table of roles to running parts. `train`, `eval` and `serve` all start theirs here."""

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
from treadle.config.roles import Role, TrainConfig
from treadle.engines.builtin.engine import SharedEngine
from treadle.engines.replica import builtin_engine
from treadle.engines.router import ReplicaRouter
from treadle.launch.inputs import Inputs, Lengths
from treadle.launch.placement import pool_requests
from treadle.launch.plan import fit, settings
from treadle.launch.plan.sizes import Machine, this_machine
from treadle.launch.specs import engine_spec, worker_of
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
from treadle.trainer.rank import Rank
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
    make, *args = worker_of(config, name, lengths, steps)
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
