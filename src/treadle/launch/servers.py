"""The parts of a run that differ when an engine is SGLang or vLLM. They are imported only then."""

import functools
from collections.abc import Callable
from typing import Any

from treadle.config import Config
from treadle.engines.servers.installed import check_client, check_installed
from treadle.model.loading import describe
from treadle.model.source import ModelSource
from treadle.records import Ids
from treadle.runtime.workers import WorkerGroup
from treadle.trainer.client import RemoteLearner
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.transfer import Transfer


def check_servers(config: Config) -> None:
    for name, role in config.servers.items():
        check_client(name)
        from treadle.engines.servers.process import check_args
        from treadle.engines.servers.server import SERVER_APIS

        check_args(name, SERVER_APIS[role.engine], role.args)
        if not role.urls and not config.joins_a_cluster:  # There, the engine may be on the other nodes alone.
            check_installed(name, role)


def worker(role: str) -> Callable[..., Any]:
    from treadle.engines.servers.replica import ServerReplica, ServerTeacher

    return ServerReplica if role == "rollout" else ServerTeacher


def syncing(
    config: Config,
    source: ModelSource,
    prompt: Ids,
    trainer: WorkerGroup,
    engines: WorkerGroup,
    route: TransferSettings,
) -> Callable[[], Transfer]:
    from treadle.weight_sync.transfer import FolderTransfer, StagedTransfer, make_probe

    probe = make_probe(learner := RemoteLearner(trainer), prompt)
    if config.rollout.urls:
        return functools.partial(FolderTransfer, learner, engines, route.folder / "model", describe(source), probe)
    return functools.partial(StagedTransfer, trainer, engines, route, probe)
