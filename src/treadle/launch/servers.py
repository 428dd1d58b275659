"""The parts of a run that differ when an engine is SGLang or vLLM. They are imported only then."""

import functools
from collections.abc import Callable
from typing import Any

from treadle.cluster.workers import WorkerGroup
from treadle.config import Config
from treadle.engines.servers.installed import check_client, check_installed
from treadle.engines.sync import Syncing
from treadle.errors import InputError
from treadle.model.loading import describe
from treadle.model.source import ModelSource
from treadle.records import Ids
from treadle.trainer.remote import RemoteLearner
from treadle.weights.channels import Route


def check_servers(config: Config, sources: dict[str, ModelSource | None]) -> None:
    for name, role in config.servers.items():
        check_client(name)
        from treadle.engines.servers.process import check_args
        from treadle.engines.servers.server import DIALECTS

        check_args(name, DIALECTS[role.engine], role.args)
        if not role.urls and not config.joins_a_cluster:  # There, the engine may be on the other nodes alone.
            check_installed(name, role)
        if (source := sources[name]) and (heads := source.config.num_attention_heads) % role.tensor:
            fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise InputError(
                f"{name}.tensor is {role.tensor}, but the model has {heads} attention heads. Use one of: {fitting}."
            )


def worker(role: str) -> Callable[..., Any]:
    from treadle.engines.servers.replica import ServerReplica, ServerTeacher

    return ServerReplica if role == "rollout" else ServerTeacher


def syncing(
    config: Config, source: ModelSource, prompt: Ids, trainer: WorkerGroup, engines: WorkerGroup, route: Route
) -> Callable[[], Syncing]:
    from treadle.engines.servers.sync import FolderSync, StagedSync, make_probe

    probe = make_probe(learner := RemoteLearner(trainer), prompt)
    if config.rollout.urls:
        return functools.partial(FolderSync, learner, engines, route.folder / "model", describe(source), probe)
    return functools.partial(StagedSync, trainer, engines, route, probe)
