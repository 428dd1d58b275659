"""A whole `Config`: one whose sections agree with each other, and whose roles can be placed."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from treadle.config.algorithm import NAMES, unknown_name
from treadle.config.objects import InMemory, take_objects
from treadle.config.roles import TeacherConfig
from treadle.config.schema import Schema
from treadle.config.section import KeyProblem
from treadle.config.tasks import ENTRY_POINTS
from treadle.errors import suggest

# A scorer's name is also that of its column in a loss.
_RESERVED = {"train", "rollout", "critic", "teacher", "advantage", "weight", "turn", "old", "sampled"}
NO_REWARDS = "is missing or empty. Name at least one, such as `rewards: [math]`, or a teacher."


class Config(Schema):
    """A whole run. Sections can be given as dicts."""

    _trains: ClassVar[bool] = True
    _objects: dict[str, InMemory] = PrivateAttr(default_factory=dict)  # By the names that stand in for them.

    @model_validator(mode="wrap")
    @classmethod
    def _with_objects(cls, given: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        values, objects = take_objects(given)
        config = check(values)
        config._objects |= objects
        return config

    @property
    def objects(self) -> dict[str, InMemory]:
        """The data and the models that it was given in memory."""
        return self._objects

    def holding(self, objects: dict[str, InMemory]) -> Self:
        config = self.model_copy()
        config._objects = objects
        return config

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not self.data.train and (self._trains or self.data.holdout):
            raise KeyProblem("data.train", "is missing.")
        try:
            _check_agents(self)
            _check_recipe(self, self._trains)
        except KeyProblem:
            # What a recipe needs depends on its algorithm. Only here is the name judged: it may be registered later.
            if (name := self.algorithm.reference) not in NAMES and ":" not in name:
                raise KeyProblem("algorithm.name", unknown_name(name)) from None
            raise
        for check in (_check_schedule, _check_scorers, _check_layout):
            check(self)
        return self


class InferenceConfig(Config):
    """For evaluating and serving, which need no training data, and no samples that differ."""

    _trains = False


def _check_schedule(config: Schema) -> None:
    if config.steps and config.epochs:
        raise KeyProblem("epochs", "and steps are both set. Keep one, or set the other to null.")
    if config.eval.every and not config.data.eval_sets:
        raise KeyProblem("eval.every", "is set, but there is no data.eval to evaluate on.")
    if config.checkpoint.best and not (config.data.eval_sets and config.checkpoint.keep):
        raise KeyProblem("checkpoint.best", "needs data.eval to judge by, and checkpoint.keep above 0.")
    if config.guard.action != "warn" and not config.checkpoint.keep:
        raise KeyProblem("guard.action", "goes back to a checkpoint, so it needs checkpoint.keep above 0.")
    for key in ("to", "storage"):
        if getattr(config.checkpoint, key) and not config.checkpoint.keep:
            raise KeyProblem(f"checkpoint.{key}", "is set, but with a checkpoint.keep of 0 none is ever written.")


def _check_scorers(config: Schema) -> None:
    for name, scorer in config.scorers.items():
        if name in _RESERVED or not re.fullmatch(r"\w+", name):
            raise KeyProblem(f"scorers.{name}", f"needs a name that is one word, and none of {sorted(_RESERVED)}.")
        if scorer.engine != "builtin" and config.sampling.temperature != 1:
            raise KeyProblem(f"scorers.{name}.engine", "scores only at a sampling.temperature of 1. Use builtin.")


def _check_agents(config: Schema) -> None:
    for task, section in zip(config.tasks.values(), (config, *config.data.mixture.values()), strict=True):
        if len(keys := [key for key in ENTRY_POINTS if getattr(section, key)]) > 1:
            raise KeyProblem(
                task.key + keys[1], f"and {keys[0]} are both set, but an episode is played in one way. Keep one."
            )
    entry_point = config.entry_point
    if entry_point and config.data.prefill:
        raise KeyProblem("data.prefill", f"has no effect with `{entry_point}`, whose turns each start afresh.")
    if not entry_point and (idle := config.episode.changed()):
        raise KeyProblem(f"episode.{idle[0]}", "has no effect without an `agent`, `tools` or an `environment`.")
    if not config.episode.history and not any(task.entry_point == "environment" for task in config.tasks.values()):
        raise KeyProblem("episode.history", "has no effect without an `environment`.")
    if not entry_point and config.algorithm.name == "grpo" and config.algorithm.credit == "turn":
        raise KeyProblem("algorithm.credit", "is turn, which needs an `agent`, `tools` or an `environment`.")
    if not entry_point and config.gateway.port is None and (idle := config.gateway.changed()):
        raise KeyProblem(f"gateway.{idle[0]}", "has no effect, since no gateway starts. Set gateway.port.")
    if not config.algorithm.on_policy and (entry_point or config.gateway.port is not None or config.rollout.staleness):
        raise KeyProblem("algorithm.on_policy", "is 0, so there is no engine for an agent, a gateway or staleness.")


def _check_recipe(config: Schema, trains: bool) -> None:
    """The algorithm's keys against the rest of the config."""
    algorithm = config.algorithm
    may_learn_from_rows = algorithm.name not in ("grpo", "gkd") and (
        algorithm.name in NAMES or ":" in algorithm.reference
    )
    for problem in () if may_learn_from_rows else ungraded(config):
        raise problem
    if trains and config.sampling.temperature == 0:
        raise KeyProblem("sampling.temperature", "is 0, so a prompt's samples would all be the same.")
    if config.teachers and config.sampling.temperature == 0:
        raise KeyProblem("sampling.temperature", "is 0, but the teacher's divergence is measured at that temperature.")
    _check_teachers(config)
    changed = set(algorithm.changed())
    idle = changed & {"advantage", "credit", "dynamic_sampling", "overlong_buffer"}
    if idle and not config.rewarded and not any(ungraded(config)):  # With nothing to grade by, that is the error.
        raise KeyProblem(f"algorithm.{min(idle)}", "works on rewards, and this run has none.")
    for name in config.data.mixture if algorithm.dynamic_sampling else ():
        if not config.tasks[name].rewarded:
            raise KeyProblem("algorithm.dynamic_sampling", f"works on rewards, and the source `{name}` has none.")
    if config.data.flat_weight < 1 and trains and not (config.rewarded and config.batch.samples > 1):
        raise KeyProblem(
            "data.flat_weight", "works on the rewards of a prompt's samples, so it needs 2 or more of those."
        )
    compares = algorithm.dynamic_sampling or (algorithm.name == "grpo" and config.rewarded)
    if trains and compares and config.batch.samples < 2:
        raise KeyProblem("batch.samples", "is 1, but rewards teach by comparing a prompt's samples. Use 2 or more.")
    if algorithm.overlong_buffer > (limit := config.sampling.max_tokens):
        raise KeyProblem("algorithm.overlong_buffer", f"is longer than a whole completion, which is {limit} tokens.")
    if config.correction == "none" and (idle := changed & {"correction_cap", "correction_level"}):
        raise KeyProblem(f"algorithm.{min(idle)}", "has no effect unless algorithm.correction is truncate or mask.")


def ungraded(config: Schema) -> Iterator[KeyProblem]:
    """For each set of prompts that has nothing to say how good a sample is."""
    own, *sources = config.tasks.values()
    for task in () if config.scorers else sources or [own]:
        if not (task.rewarded or task.teacher):
            yield KeyProblem(f"{task.key}rewards", NO_REWARDS)
    for name in config.data.of_source("").eval_sets if sources else ():
        if not (own.rewarded or own.teacher or config.scorers):
            advice = "Set `rewards` for the whole run, or give the set a source's name."
            yield KeyProblem("data.eval", f"has the set `{name}`, which nothing grades. {advice}")


def _check_teachers(config: Schema) -> None:
    algorithm, teachers = config.algorithm, config.teachers.values()
    if not teachers:
        if algorithm.name == "gkd":
            raise KeyProblem("algorithm.name", "is gkd, which needs a `teacher`, such as `teacher: {model: ...}`.")
        if idle := set(algorithm.changed()) & {"teacher_weight", "renormalize"}:
            raise KeyProblem(f"algorithm.{min(idle)}", "has no effect without a `teacher`.")
    for key, teacher in teachers:
        _check_teacher(config, key, teacher)
    if algorithm.name != "gkd":
        return
    for task in config.tasks.values():
        if task.name and not task.teacher:
            raise KeyProblem(f"{task.key}teacher", "is missing, and with gkd every source needs one.")
    sizes = {teacher.top_k for _, teacher in teachers}
    for key, _ in [*teachers][1:] if len(sizes) > 1 or None in sizes else ():
        raise KeyProblem(f"{key}.top_k", "is needed: with gkd, several teachers all need the same top_k, such as 64.")


def _check_teacher(config: Schema, key: str, teacher: TeacherConfig) -> None:
    algorithm = config.algorithm
    if algorithm.name == "gkd" and teacher.workers and not teacher.top_k:
        raise KeyProblem(
            f"{key}.devices",
            "makes replicas, which give only their top k tokens, but gkd would need the whole vocabulary. "
            f"Set {key}.top_k, such as 64, or keep the teacher inside the trainer.",
        )
    if teacher.engine != "builtin" and config.sampling.temperature != 1 and not algorithm.renormalize:
        raise KeyProblem(
            "sampling.temperature",
            f"is not 1, but {teacher.engine} scores only at 1. Use algorithm.renormalize, or a built-in teacher.",
        )
    if algorithm.renormalize and (teacher.top_k or 0) < 2:
        raise KeyProblem("algorithm.renormalize", f"needs a {key}.top_k of 2 or more.")
    if algorithm.name == "grpo" and not config.rewarded and not algorithm.teacher_weight:
        raise KeyProblem("algorithm.teacher_weight", "is 0 and there are no rewards, so nothing would be learnt.")


def _check_layout(config: Schema) -> None:
    named = [role for pool in config.colocate or () for role in pool]
    for role in named:
        if role in config.role_table and role not in config.roles:
            key = config.role_table[role].key
            raise KeyProblem("colocate", f"names `{role}`, which is inside the trainer unless {key}.devices is set.")
        if role not in {*config.roles, "rollout"}:
            raise KeyProblem("colocate", f"names `{role}`, which is no role of this run. {suggest(role, config.roles)}")
        if getattr(config.roles.get(role), "urls", ()):
            raise KeyProblem("colocate", f"names `{role}`, whose servers already run on devices of their own.")
        if named.count(role) > 1:
            raise KeyProblem("colocate", f"names `{role}` twice, but a role has one set of devices.")
    for pool in config.pools:
        for key in ("devices", "nodes"):
            asked = {role: value for role in pool if (value := getattr(config.roles[role], key)) != "auto"}
            if len(set(asked.values())) > 1:
                listing = " and ".join(
                    f"{config.role_table[role].key}.{key} is {value}" for role, value in asked.items()
                )
                raise KeyProblem("colocate", f"has roles share devices, but {listing}. Make them equal, or use [].")
    if config.runtime == "torchrun" and config.ray.address is not None:
        raise KeyProblem("runtime", "is torchrun, but ray.address names a Ray cluster. Keep one of the two.")
    if config.runtime == "embedded" and config.distributed:
        need = f"needs {config.devices} devices" if config.devices > 1 else "sets ray.address"
        need = "has a server for an engine" if config.servers else need
        need = "trains on Megatron" if config.train.backend == "megatron" else need
        raise KeyProblem("runtime", f"is embedded, which is one device in this process, but this run {need}.")
    if config.train.backend == "megatron" and config.optimizer.name == "muon":
        raise KeyProblem(
            "optimizer.name", "is muon, but Megatron's optimizer cuts matrices up. Use train.backend: torch."
        )
    if config.train.backend == "megatron" and config.train.vision == "train":
        raise KeyProblem("train.vision", "is train, but on Megatron the tower is frozen. Use train.backend: torch.")
    _check_servers(config)
    colocated = config.colocated
    if colocated and config.rollout.staleness:
        raise KeyProblem("rollout.staleness", "needs engines that run while the trainer does, but they are colocated.")
    if colocated and config.rollout.sleep_level == 0 and config.train.offload is True:
        raise KeyProblem("train.offload", "is true, but with rollout.sleep_level 0 nothing is offloaded. Keep one.")
    if config.sync.transport == "broadcast" and colocated:
        raise KeyProblem("sync.transport", "is broadcast, but NCCL cannot join two processes on one GPU. Use shared.")
    if config.sync.transport == "shared" and not colocated:
        raise KeyProblem("sync.transport", "is shared, but train and rollout are not colocated. Use broadcast.")


def _check_servers(config: Schema) -> None:
    if config.rollout.drain > config.ray.timeout / 4:
        raise KeyProblem("rollout.drain", f"must be at most a quarter of ray.timeout, which is {config.ray.timeout:g}.")
    if "rollout" not in config.servers:
        return
    sampling = config.sampling
    if config.rollout.urls and config.sync.transport not in ("auto", "disk"):
        raise KeyProblem("sync.transport", "must be disk for servers that already run.")
    if config.rollout.urls and config.sync.delta is True:
        raise KeyProblem("sync.delta", "is true, but servers that already run can only load a whole model.")
    if config.rollout.engine == "vllm" and max(sampling.temperature, config.eval.temperature) > 2:
        raise KeyProblem("rollout.engine", "is vllm, which takes no temperature above 2.")
    if config.rollout.engine == "vllm" and sampling.temperature != 1 and (sampling.top_p < 1 or sampling.top_k):
        raise KeyProblem(
            "sampling.top_k" if sampling.top_k else "sampling.top_p",
            "is set, but vLLM cannot give tempered log-probabilities without truncating them too. "
            "Remove it, or use a temperature of 1 or another engine.",
        )
