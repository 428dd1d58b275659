"""Which class each kind of role runs as, and the part of the config that its workers are given."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.config import Config
from treadle.config.roles import EngineConfig, ModelSpec
from treadle.engines.replica import BuiltinReplica, EngineSpec
from treadle.launch.inputs import Lengths
from treadle.runs.folder import SharedFolderCheck
from treadle.runtime.workers import Pool, WorkerGroup
from treadle.trainer.megatron import start as megatron
from treadle.trainer.rank import TrainerSpec
from treadle.trainer.torch.rank import ScorerReplica, TrainerRank, start_rank


def start_workers(
    config: Config, name: str, pool: Pool, lengths: Lengths, steps: int, check: SharedFolderCheck | None
) -> WorkerGroup[Any]:
    """They load nothing until the group is made `ready`, so all roles' processes can start together."""
    role = config.role_table[name]
    trains = role.kind == "trains"
    make, *args = _worker(config, name, lengths, steps)
    # Workers that are in no process group can be replaced one by one.
    joined = trains or (name not in config.servers and role.section.tensor > 1)
    group = pool.start(
        functools.partial(check.before, make) if check else make,
        *args,
        role=name,
        backend="auto" if joined else None,
        timeout=config.ray.timeout,
        silence=config.recovery.silence,
        wait=False,
        environment=megatron.environment(config.train) if trains else {},
    )
    group.span = role.section.span
    group.stages = config.train.pipeline if trains else 1
    return group


def _worker(config: Config, name: str, lengths: Lengths, steps: int) -> tuple[Callable[..., Any], *tuple[Any, ...]]:
    """What makes the worker, and its arguments."""
    role = config.role_table[name]
    if role.kind == "trains":
        on_torch = start_rank if config.on_ray else TrainerRank
        return megatron.start_rank if config.train.backend == "megatron" else on_torch, trainer_spec(config, steps)
    spec = engine_spec(config, name, lengths, synced=steps > 0 and role.kind == "generates")
    if name in config.servers:
        from treadle.engines.servers.replica import ServerReplica, ServerScorer  # These need an extra.

        return ServerReplica if role.kind == "generates" else ServerScorer, spec
    if role.kind == "generates":
        return BuiltinReplica, spec
    return ScorerReplica, spec.model, config.train, spec.temperature, spec.sleeps


def model_spec(config: Config, name: str) -> ModelSpec:
    return ModelSpec(config.portable.role_table[name].model, config.trust_remote_code, config.precision)


def trainer_spec(config: Config, steps: int) -> TrainerSpec:
    return TrainerSpec(
        model=model_spec(config, config.trainer.name),
        train=config.train,
        optimizer=config.optimizer,
        steps=steps,
        seed=config.seed,
        temperature=config.sampling.temperature,
        replays_routing=config.algorithm.router_replay != "none",
        frozen={role.name: role.model for role in config.portable.roles_that("scores") if not role.section.workers},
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
