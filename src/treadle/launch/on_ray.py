"""The roles as groups of workers on a Ray cluster. Data, rewards and the loop stay in this process."""

import functools
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from treadle.cluster.connection import Cluster
from treadle.cluster.pool import Pool
from treadle.cluster.workers import WorkerGroup
from treadle.config import Config
from treadle.engines.fleet import Fleet
from treadle.engines.handover import Handover
from treadle.engines.replica import Replica
from treadle.engines.shared import NoEngine
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.runs.folder import RunFolder
from treadle.runs.restarts import Restarts
from treadle.trainer.remote import RemoteLearner, RemoteScorer, RemoteState
from treadle.trainer.torch.frozen import TeacherReplica
from treadle.trainer.torch.rank import start_rank
from treadle.weights.channels import Route

AUTO_BUCKET_MB = {"cuda": 512, "cpu": 64}


def start_roles(config: Config, inputs: Inputs, folder: RunFolder, restarts: Restarts, stack: ExitStack) -> Roles:
    stack.callback(shutil.rmtree, buckets := folder.path / "sync", ignore_errors=True)
    cluster = stack.enter_context(Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait))
    pools: dict[str, Pool] = {}
    for names in config.pools:
        sharing = [config.roles[name] for name in names]
        nodes = next((role.nodes for role in sharing if role.nodes != "auto"), None)
        pools |= dict.fromkeys(names, cluster.reserve(sharing[0].devices, nodes, " with ".join(names)))
    theirs, once_seen = config.portable, folder.lock.proof().before

    def start(role: str, make: Callable[..., Any], argument: Any, backend: Any = None) -> WorkerGroup | None:
        waits: dict[str, Any] = {"timeout": config.ray.timeout, "silence": config.recovery.silence, "wait": False}
        worker = functools.partial(once_seen, make)
        return (
            pools[role].start(worker, theirs, argument, role=role, backend=backend, **waits) if role in pools else None
        )

    trainer = start("train", start_rank, inputs.steps, "auto")
    engines = start("rollout", Replica, inputs.longest)
    teachers = start("teacher", TeacherReplica, ("teacher",) not in config.pools)
    assert trainer is not None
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
    if colocated := pools["train"] is pools["rollout"]:
        trainer.call("sleep")
    engines.ready()
    channel = config.sync.transport if config.sync.transport != "auto" else "shared" if colocated else "broadcast"
    megabytes = AUTO_BUCKET_MB[facts["device"]] if config.sync.bucket_mb == "auto" else config.sync.bucket_mb
    route = Route(channel, int(megabytes * 2**20), buckets, config.ray.timeout)
    handover = Handover(trainer, engines, route, config.rollout.sleep_level if colocated else None, restarts)
    return replace(roles, engine=Fleet(engines, handover.mend), transport=handover, facts=facts | {"sync": channel})
