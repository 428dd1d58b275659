"""The roles as groups of workers on a Ray cluster. Data, rewards and the loop stay in this process."""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from treadle.config import Config
from treadle.engines.replica import Replica
from treadle.engines.router import ReplicaRouter
from treadle.engines.shared import NoEngine
from treadle.launch import servers
from treadle.launch.inputs import Inputs
from treadle.launch.plan.planning import fit, settings
from treadle.launch.plan.sizes import Machine, this_machine
from treadle.launch.roles import Roles
from treadle.runs.folder import RunFolder
from treadle.runtime.ray import Cluster, Pool
from treadle.runtime.workers import Restarts, WorkerGroup
from treadle.trainer.client import RemoteLearner, RemoteScorer, RemoteState
from treadle.trainer.megatron import start as megatron
from treadle.trainer.torch.rank import TeacherReplica, start_rank
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.remote import RemoteSync
from treadle.weight_sync.transfer import BucketTransfer, Transfer

_WORKERS: dict[str, Callable[..., Any]] = {"train": start_rank, "rollout": Replica, "teacher": TeacherReplica}


def start_roles(config: Config, inputs: Inputs, folder: RunFolder, restarts: Restarts, stack: ExitStack) -> Roles:
    stack.callback(shutil.rmtree, buckets := folder.path / "sync", ignore_errors=True)
    cluster = stack.enter_context(Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait))
    pools = _reserve(config, cluster)
    config = fit(config, inputs, _machine(config, pools))
    groups = _start_groups(config, inputs, folder, pools)
    trainer, engines, teachers = groups["train"], groups.get("rollout"), groups.get("teacher")
    if teachers:  # First, since those that share a device leave it at once.
        teachers.ready()
    facts = {"runtime": "ray", **trainer.ready().call("facts")[0], **settings(config)}
    roles = Roles(
        engine=None,
        learner=RemoteLearner(trainer),
        state=RemoteState(trainer),
        reference=RemoteScorer(trainer, "reference") if config.algorithm.kl else None,
        teacher=RemoteScorer(teachers or trainer, "teacher") if config.teacher else None,
        transport=NoEngine(),
        facts=facts,
    )
    if engines is None:
        return roles
    if config.sleep_level:
        trainer.call("sleep")
    engines.ready()
    route = _route(config, facts["device"], buckets)
    connect: Callable[[], Transfer] = functools.partial(BucketTransfer, trainer, engines, route)
    if "rollout" in config.servers:
        connect = servers.syncing(config, inputs.source, inputs.first.ids, trainer, engines, route)
    handover = RemoteSync(trainer, engines, connect, config.sleep_level, restarts)
    stack.callback(handover.close)
    return replace(
        roles, engine=ReplicaRouter(engines, handover.mend), transport=handover, facts=facts | {"sync": route.channel}
    )


def _reserve(config: Config, cluster: Cluster) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for names in config.pools:
        sharing = [config.roles[name] for name in names]
        nodes = next((role.nodes for role in sharing if role.nodes != "auto"), None)
        attached = bool(getattr(sharing[0], "urls", ()))  # Its workers only talk to servers.
        pools |= dict.fromkeys(names, cluster.reserve(sharing[0].workers, nodes, " with ".join(names), cpu=attached))
    return pools


def _machine(config: Config, pools: dict[str, Pool]) -> Machine:
    """Workers are asked, since the driver may have no GPU. If their devices differ, the smallest counts."""
    if not pools["train"].gpu:
        here = this_machine(config.precision, config.devices, torch.device("cpu"))
        return replace(here, memory=sys.maxsize) if config.joins_a_cluster else here  # It says nothing of the others.
    asked = [pool for pool in dict.fromkeys(pools.values()) if pool.gpu]
    groups = [pool.start(this_machine, config.precision, 1, role="planner", backend=None, wait=False) for pool in asked]
    machines = [group.ready().run(_described) for group in groups]
    for group in groups:
        group.close()
    least = min(machine.memory for some in machines for machine in some)
    return replace(machines[0][0], memory=least, host_memory=min(it.host_memory for it in machines[0]))


def _described(machine: Machine) -> Machine:
    return replace(machine, node_devices=int(os.environ["LOCAL_WORLD_SIZE"]))


def _start_groups(config: Config, inputs: Inputs, folder: RunFolder, pools: dict[str, Pool]) -> dict[str, WorkerGroup]:
    """Their processes start together, and load nothing until they are made `ready`."""
    theirs, once_seen, groups = config.portable, folder.lock.proof().before, {}
    for name, pool in pools.items():
        make = servers.worker(name) if name in config.servers else _WORKERS[name]
        make = megatron.start_rank if name == "train" and config.train.backend == "megatron" else make
        groups[name] = pool.start(
            functools.partial(once_seen, make),
            theirs,
            inputs.data.steps if name == "train" else inputs.longest,
            role=name,
            backend=backend_of(config, name),
            timeout=config.ray.timeout,
            silence=config.recovery.silence,
            wait=False,
            environment=megatron.environment(config.train) if name == "train" else {},
        )
        groups[name].span = getattr(config.roles[name], "span", 1)
    groups["train"].stages = config.train.pipeline
    return groups


def backend_of(config: Config, name: str) -> Literal["auto"] | None:
    """Workers that are in no process group can be replaced one by one."""
    return "auto" if name == "train" or (name not in config.servers and config.roles[name].tensor > 1) else None


def _route(config: Config, device: str, folder: Path) -> TransferSettings:
    usual = "disk" if config.rollout.urls else "shared" if config.colocated else "broadcast"
    channel = usual if config.sync.transport == "auto" else config.sync.transport
    return TransferSettings(channel, config.sync.bucket_bytes(device), folder, config.ray.timeout)
