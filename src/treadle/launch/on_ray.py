"""The roles as groups of workers on a Ray cluster. Data, rewards and the loop stay in this process."""

import functools
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from treadle.cluster.connection import Cluster
from treadle.cluster.pool import Pool
from treadle.cluster.workers import WorkerGroup
from treadle.config import Config
from treadle.engines.fleet import Fleet
from treadle.engines.handover import Handover
from treadle.engines.replica import Replica
from treadle.engines.shared import NoEngine
from treadle.engines.sync import Sync, Syncing
from treadle.launch import servers
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.runs.folder import RunFolder
from treadle.runs.restarts import Restarts
from treadle.trainer.megatron import start as megatron
from treadle.trainer.remote import RemoteLearner, RemoteScorer, RemoteState
from treadle.trainer.torch.rank import start_rank
from treadle.trainer.torch.teacher import TeacherReplica
from treadle.weights.channels import Route

_WORKERS: dict[str, Callable[..., Any]] = {"train": start_rank, "rollout": Replica, "teacher": TeacherReplica}


def start_roles(config: Config, inputs: Inputs, folder: RunFolder, restarts: Restarts, stack: ExitStack) -> Roles:
    stack.callback(shutil.rmtree, buckets := folder.path / "sync", ignore_errors=True)
    cluster = stack.enter_context(Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait))
    groups = _start_groups(config, inputs, folder, _reserve(config, cluster))
    trainer, engines, teachers = groups["train"], groups.get("rollout"), groups.get("teacher")
    if teachers:  # First, since those that share a device leave it at once.
        teachers.ready()
    facts = {"runtime": "ray", **trainer.ready().call("facts")[0]}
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
    if config.colocated:
        trainer.call("sleep")
    engines.ready()
    route = _route(config, facts["device"], buckets)
    connect: Callable[[], Syncing] = functools.partial(Sync, trainer, engines, route)
    if "rollout" in config.servers:
        connect = servers.syncing(config, inputs.source, inputs.first.ids, trainer, engines, route)
    handover = Handover(trainer, engines, connect, config.rollout.sleep_level if config.colocated else None, restarts)
    stack.callback(handover.close)
    return replace(
        roles, engine=Fleet(engines, handover.mend), transport=handover, facts=facts | {"sync": route.channel}
    )


def _reserve(config: Config, cluster: Cluster) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for names in config.pools:
        sharing = [config.roles[name] for name in names]
        nodes = next((role.nodes for role in sharing if role.nodes != "auto"), None)
        attached = bool(getattr(sharing[0], "urls", ()))  # Its workers only talk to servers.
        pools |= dict.fromkeys(names, cluster.reserve(sharing[0].workers, nodes, " with ".join(names), cpu=attached))
    return pools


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
        )
        groups[name].span = getattr(config.roles[name], "span", 1)
    groups["train"].stages = config.train.pipeline
    return groups


def backend_of(config: Config, name: str) -> Literal["auto"] | None:
    """Workers that are in no process group can be replaced one by one."""
    return "auto" if name == "train" or (name not in config.servers and config.roles[name].tensor > 1) else None


def _route(config: Config, device: str, folder: Path) -> Route:
    usual = "disk" if config.rollout.urls else "shared" if config.colocated else "broadcast"
    channel = usual if config.sync.transport == "auto" else config.sync.transport
    return Route(channel, config.sync.bucket_bytes(device), folder, config.ray.timeout)
