"""Which class each kind of role runs as, and what its workers are told."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.config import Config
from treadle.config.learned import JudgeConfig
from treadle.config.roles import EngineConfig, ModelSpec, TrainConfig
from treadle.engines.graders import ClassifierReplica, JudgeReplica
from treadle.engines.replica import BuiltinReplica, EngineSpec
from treadle.launch.inputs import Lengths
from treadle.trainer.megatron import start as megatron
from treadle.trainer.rank import TrainerSpec
from treadle.trainer.torch.rank import ScorerReplica, TrainerRank, start_rank


def worker_of(config: Config, name: str, lengths: Lengths, steps: int) -> tuple[Callable[..., Any], *tuple[Any, ...]]:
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
