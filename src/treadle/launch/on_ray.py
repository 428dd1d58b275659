"""The roles as groups of workers on a Ray cluster. Data, rewards and the loop stay in this process."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from treadle.cluster.connection import Cluster
from treadle.cluster.pool import Pool
from treadle.config import Config
from treadle.engines.fleet import Fleet
from treadle.engines.handover import Apart, Colocated, Sync
from treadle.engines.replica import Replica
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.trainer.remote import RemoteLearner, RemoteScorer
from treadle.trainer.torch.rank import start_rank
from treadle.weights.channels import Route

AUTO_BUCKET_MB = {"cuda": 512, "cpu": 64}


def start_roles(config: Config, inputs: Inputs, folder: Path, stack: ExitStack) -> Roles:
    stack.callback(shutil.rmtree, buckets := folder / "sync", ignore_errors=True)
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
    trainer = pools["train"].start(start_rank, theirs, inputs.steps, role="train", timeout=timeout, wait=False)
    engines = pools["rollout"].start(
        Replica, theirs, inputs.longest, role="rollout", backend=None, timeout=timeout, wait=False
    )
    facts = {"runtime": "ray", **trainer.ready().call("facts")[0]}
    if colocated:
        trainer.call("sleep")
    engines.ready()

    channel = config.sync.transport if config.sync.transport != "auto" else "shared" if colocated else "broadcast"
    megabytes = AUTO_BUCKET_MB[facts["device"]] if config.sync.bucket_mb == "auto" else config.sync.bucket_mb
    sync = Sync(trainer, engines, Route(channel, int(megabytes * 2**20), buckets, timeout))
    return Roles(
        engine=Fleet(engines),
        learner=RemoteLearner(trainer),
        reference=RemoteScorer(trainer, reference=True) if config.algorithm.kl else None,
        transport=Colocated(trainer, engines, sync, config.rollout.sleep_level) if colocated else Apart(engines, sync),
        facts=facts | {"sync": channel},
    )
