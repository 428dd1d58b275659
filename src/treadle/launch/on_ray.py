"""The roles as groups of workers on a Ray cluster. Data, rewards and the loop stay in this process."""

import functools
import shutil
from contextlib import ExitStack
from pathlib import Path

from treadle.cluster.connection import Cluster
from treadle.cluster.pool import Pool
from treadle.config import Config
from treadle.engines.fleet import Fleet
from treadle.engines.handover import Handover
from treadle.engines.replica import Replica
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.runs.folder import RunFolder
from treadle.runs.restarts import Restarts
from treadle.trainer.remote import RemoteLearner, RemoteScorer, RemoteState
from treadle.trainer.torch.rank import start_rank
from treadle.weights.channels import Route

AUTO_BUCKET_MB = {"cuda": 512, "cpu": 64}


def start_roles(config: Config, inputs: Inputs, folder: RunFolder, restarts: Restarts, stack: ExitStack) -> Roles:
    stack.callback(shutil.rmtree, buckets := folder.path / "sync", ignore_errors=True)
    cluster = stack.enter_context(Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait))
    pools: dict[str, Pool] = {}
    for names in config.pools:
        roles = [config.roles[name] for name in names]
        nodes = next((role.nodes for role in roles if role.nodes != "auto"), None)
        pools |= dict.fromkeys(names, cluster.reserve(roles[0].devices, nodes, " with ".join(names)))
    colocated, timeout = pools["train"] is pools["rollout"], config.ray.timeout

    # Workers have another working directory, and no use for the rewards, whose code they may lack.
    model = str(Path(inputs.source.name).absolute()) if Path(inputs.source.name).is_dir() else config.model
    theirs = config.model_copy(update={"model": model, "rewards": ()})
    once_seen, silence = folder.lock.proof().before, config.recovery.silence
    start = functools.partial(Pool.start, timeout=timeout, silence=silence, wait=False)
    trainer = start(pools["train"], functools.partial(once_seen, start_rank), theirs, inputs.steps, role="train")
    engines = start(
        pools["rollout"], functools.partial(once_seen, Replica), theirs, inputs.longest, role="rollout", backend=None
    )
    facts = {"runtime": "ray", **trainer.ready().call("facts")[0]}
    if colocated:
        trainer.call("sleep")
    engines.ready()

    channel = config.sync.transport if config.sync.transport != "auto" else "shared" if colocated else "broadcast"
    megabytes = AUTO_BUCKET_MB[facts["device"]] if config.sync.bucket_mb == "auto" else config.sync.bucket_mb
    route = Route(channel, int(megabytes * 2**20), buckets, timeout)
    handover = Handover(trainer, engines, route, config.rollout.sleep_level if colocated else None, restarts)
    return Roles(
        engine=Fleet(engines, handover.mend),
        learner=RemoteLearner(trainer),
        state=RemoteState(trainer),
        reference=RemoteScorer(trainer, reference=True) if config.algorithm.kl else None,
        transport=handover,
        facts=facts | {"sync": channel},
    )
