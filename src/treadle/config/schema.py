"""The config's keys, and what follows from them, above all the table of roles. Larger sections have their own files."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from treadle.config.algorithm import AlgorithmConfig
from treadle.config.data import DataConfig
from treadle.config.optimizer import OptimizerConfig
from treadle.config.roles import (
    CriticConfig,
    EngineConfig,
    RayConfig,
    Role,
    RoleConfig,
    RoleKind,
    RolloutConfig,
    ScorerConfig,
    SyncConfig,
    TeacherConfig,
    TrainConfig,
)
from treadle.config.rollout import (
    FROM_SAMPLING,
    BatchConfig,
    Code,
    CodeWithArgs,
    EpisodeConfig,
    EvalConfig,
    GatewayConfig,
    RewardConfig,
    SamplingConfig,
)
from treadle.config.section import OneOrMany, Section, Text
from treadle.config.tasks import Task, at_revision, entry_point_of, grading_roles
from treadle.system.processes import under_torchrun


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints, or 0 for none between. The last step and a preemption always get one."""
    keep: NonNegativeInt = 2
    """How many of the newest to keep. With 0, none is ever written."""
    best: bool = False
    """Save at each evaluation too, and also keep the checkpoint with the highest mean reward over `data.eval`."""
    to: Text | None = None
    """An fsspec URL for the checkpoints and a copy of the logs, such as `s3://bucket/run`. `null` is `output_dir`."""
    storage: Text | None = None
    """`file.py:factory`, which gives a writer and a reader of torch's distributed checkpoint in place of Treadle's."""
    timeout: PositiveFloat = 1800
    """Seconds for one save, with any wait for its store."""
    allow_changes: bool = False
    """Resume although the settings or the data have changed, and record how. `--allow-changes` sets it."""


class ExportConfig(Section):
    dtype: Literal["fp32", "bf16"] = "fp32"
    """Of `model/`. bf16 is half the size, but rounds away much of what a short run has learned."""


class RecoveryConfig(Section):
    restarts: NonNegativeInt = 5
    """How many times one command may replace an engine or restart the trainer."""
    silence: PositiveFloat = 120
    """Seconds for which a worker or a checkpoint's writer may give no sign of life, before it counts as frozen."""


class GuardConfig(Section):
    action: Literal["warn", "stop", "rewind"] = "warn"
    """What [trouble in a run](explain.md#the-guard) leads to. `stop` and `rewind` go back to a checkpoint."""
    rewinds: NonNegativeInt = 2
    """How many times `rewind` goes on with a lower learning rate, before it stops."""


class LogConfig(Section):
    samples: NonNegativeInt | Literal["all"] = 16
    """Episodes written to the run folder for each step, and for each set in an evaluation."""
    to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMany] = ()
    """Also send the metrics to `tensorboard`, `wandb` or both."""

    @property
    def limit(self) -> int | None:
        return None if self.samples == "all" else self.samples


_STARTING_MODEL = ScorerConfig()


class Schema(Section):
    """A `Config`, before its sections are checked against each other."""

    model: Text
    """A Hugging Face model: a hub id or a folder."""
    revision: Text | None = None
    """A hub model's branch, tag or commit. A run records the commit that it got, and resumes with that."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    output_dir: Text = "runs/default"
    """The run folder. To train from a config file, the default is `runs/` and the file's name."""
    seed: NonNegativeInt = 0
    """Decides the order of the prompts and every sample."""
    steps: PositiveInt | None = None
    """Rollouts to train on. With neither this nor `epochs`, 100."""
    epochs: PositiveFloat | None = None
    """Passes over the data, rounded up to whole steps."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the computation: `auto` is bf16 on a GPU that has it, else fp32. fp16 scales the loss. Masters are fp32."""
    data: DataConfig
    rewards: Annotated[tuple[RewardConfig, ...], OneOrMany] = ()
    agent: Code | None = None
    """What plays each episode: `file.py:function`, or the URL of an agent in another process."""
    tools: Annotated[tuple[CodeWithArgs, ...], OneOrMany] = ()
    """Functions that the model may call, each as `file.py:function`, or `{name, args}`, as for `mcp`."""
    environment: CodeWithArgs | None = None
    """A class with `reset` and `step`, as `file.py:Class`, or `{name, args}`, as for an [adapter](environments.md)."""
    episode: EpisodeConfig = EpisodeConfig()
    gateway: GatewayConfig = GatewayConfig()
    batch: BatchConfig = BatchConfig()
    sampling: SamplingConfig = SamplingConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    rollout: RolloutConfig = RolloutConfig()
    critic: CriticConfig | None = None
    teacher: TeacherConfig | None = None
    scorers: dict[str, ScorerConfig] = Field({}, max_length=64)
    colocate: tuple[tuple[str, ...], ...] | None = None
    """Lists of roles that share their devices. `null` is `[[train, rollout]]` for equal devices and no staleness."""
    runtime: Literal["auto", "embedded", "ray", "torchrun"] = "auto"
    """Where the roles run. `auto` is in this process for one device, else on Ray, or on torchrun if that started it."""
    ray: RayConfig = RayConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    guard: GuardConfig = GuardConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def role_table(self) -> dict[str, Role]:
        """Every role of the run. The checks, the plan, placement, sleep and recovery all read this."""
        policy = at_revision(self.model, self.revision)
        roles = [Role("train", "trains", policy, self.train, "train")]
        if self.algorithm.on_policy or self.eval.generate:
            roles.append(Role("rollout", "generates", policy, self.rollout, "rollout"))
        if critic := self.critic:
            model = at_revision(critic.model, critic.revision) if critic.model else policy
            beside = None if critic.devices else "train"
            roles.append(Role("critic", "trains", model, critic.completed(self.train), "critic", beside=beside))
        scorers = ({"reference": _STARTING_MODEL} if self.algorithm.kl else {}) | self.scorers
        for name, scorer in scorers.items():
            model = at_revision(scorer.model, scorer.revision) if scorer.model else policy
            roles.append(Role(name, "scores", model, scorer, f"scorers.{name}"))
        for name, (key, teacher) in self.teachers.items():
            full_logits = self.algorithm.name == "gkd" and not teacher.top_k
            model = at_revision(teacher.model, teacher.revision)
            role = Role(name, "scores", model, teacher, key, teacher.top_k, full_logits)
            roles.append(replace(role, privileged=True))
        if any(role.kind == "generates" for role in roles):
            taken = {"critic", "reference", "teacher", *(role.name for role in roles)}  # An algorithm may add these.
            roles += grading_roles(self.tasks.values(), self.rollout, taken)
        return {role.name: role for role in roles}

    @property
    def tasks(self) -> dict[str, Task]:
        """By source. First comes the run's own, whose name is empty, and which plain data has."""
        key = entry_point_of(self)
        own = Task("", self.rewards, "rewards", key and getattr(self, key), key, "teacher" if self.teacher else None)
        sources = enumerate(self.data.mixture.items())
        return {"": own} | {name: own.for_source(name, number, source) for number, (name, source) in sources}

    @property
    def teachers(self) -> dict[str, tuple[str, TeacherConfig]]:
        """By role, the key and the section of each."""
        sections = [self.teacher, *(source.teacher for source in self.data.mixture.values())]
        pairs = zip(self.tasks.values(), sections, strict=True)
        return {task.teacher: (f"{task.key}teacher", it) for task, it in pairs if task.teacher and it}

    def trusts(self, role: Role) -> bool:
        """Whether code that comes with its model may run."""
        return self.trust_remote_code or getattr(role.section, "trust_remote_code", False)

    @property
    def namings(self) -> list[Role]:
        """Each role once for each key that names it."""
        return [replace(role, key=key) for role in self.role_table.values() for key in (role.key, *role.also)]

    def roles_that(self, kind: RoleKind) -> list[Role]:
        return [role for role in self.role_table.values() if role.kind == kind]

    @property
    def trainer(self) -> Role:
        """The policy's."""
        return self.roles_that("trains")[0]

    @property
    def generator(self) -> Role | None:
        return next(iter(self.roles_that("generates")), None)

    @property
    def roles(self) -> dict[str, RoleConfig]:
        """The sections of those that have workers of their own. The others are inside the trainer."""
        return {name: role.section for name, role in self.role_table.items() if role.section.workers}

    @property
    def pools(self) -> list[tuple[str, ...]]:
        """The roles that share each set of devices."""
        asked, placed = self.colocate, self.roles
        if asked is None:
            alike = self.train.devices == self.rollout.devices and not (self.rollout.urls or self.rollout.staleness)
            asked = (("train", "rollout"),) if alike else ()
        shared = [tuple(name for name in pool if name in placed) for pool in asked]
        rest = [role for role in self.role_table.values() if role.name in placed.keys() - set().union(*shared)]
        pools = [*filter(None, shared), *((role.name,) for role in rest if not role.beside)]
        return [(*pool, *(role.name for role in rest if role.beside in pool)) for pool in pools]

    def pool_of(self, role: Role) -> tuple[str, ...]:
        return next(pool for pool in self.pools if role.name in pool)

    @property
    def devices(self) -> int:
        return sum(self.roles[pool[0]].workers for pool in self.pools)

    @property
    def colocated(self) -> bool:
        """Whether the trainer and the engines take turns on the same devices."""
        return any({"train", "rollout"} <= set(pool) for pool in self.pools)

    @property
    def sleep_level(self) -> int:
        """`rollout.sleep_level`, or 0 for roles apart, which never sleep."""
        return self.rollout.sleep_level if self.colocated else 0

    def sends_deltas(self, half_precision: bool) -> bool:
        """`sync.delta`. In fp32 nearly every weight changes at every step, and shared memory is as fast as a delta."""
        if self.sync.delta != "auto":
            return self.sync.delta and self.sleep_level < 2
        return self.rollout.engine == "builtin" and not self.colocated and (half_precision or bool(self.train.lora))

    def sleeps(self, role: Role) -> bool:
        """Whether a role with workers of its own gives their devices up between its turns."""
        return self.sleep_level > 0 if role.name in ("train", "rollout") else len(self.pool_of(role)) > 1

    @property
    def servers(self) -> dict[str, EngineConfig]:
        """The roles whose engine is SGLang or vLLM."""
        return {name: it for name, it in self.roles.items() if isinstance(it, EngineConfig) and it.engine != "builtin"}

    def launcher_for(self, names: Collection[str]) -> Literal["embedded", "ray", "torchrun"]:
        """What runs these roles."""
        devices = sum(self.roles[pool[0]].workers for pool in self.pools if set(pool) & set(names))
        megatron = "train" in names and self.train.backend == "megatron"
        asked = bool(names) and (self.runtime in ("ray", "torchrun") or self.ray.address is not None)
        if not (devices > 1 or megatron or asked or any(name in self.servers for name in names)):
            return "embedded"
        if self.runtime == "ray" or self.ray.address is not None:
            return "ray"
        return "torchrun" if self.runtime == "torchrun" or under_torchrun() else "ray"

    def needs_ray(self, names: Collection[str]) -> bool:
        return self.launcher_for(names) == "ray"

    @property
    def launcher(self) -> str:
        return self.launcher_for(self.roles)

    @property
    def distributed(self) -> bool:
        """Whether the workers are processes of their own."""
        return self.launcher != "embedded"

    @property
    def on_ray(self) -> bool:
        return self.needs_ray(self.roles)

    @property
    def joins_a_cluster(self) -> bool:
        """Whether workers may run on other machines."""
        if self.launcher == "torchrun":
            return os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        return (self.ray.address or os.environ.get("RAY_ADDRESS") or "local") != "local"

    @property
    def entry_point(self) -> str | None:
        """Which key says how episodes are played, if they are more than one completion. In a mixture, the first."""
        return next((task.entry_point for task in self.tasks.values() if task.entry_point), None)

    @property
    def door(self) -> str | None:
        """`entry_point`, under the name that it was released with."""
        return self.entry_point

    @property
    def rewarded(self) -> bool:
        return any(task.rewarded for task in self.tasks.values())

    @property
    def needs_contrast(self) -> bool:
        """Whether a flat group teaches nothing. A teacher or a critic gives a signal of its own."""
        return not (self.teachers or self.critic)

    @property
    def correction(self) -> str:
        """`algorithm.correction`, with `auto` decided."""
        if self.algorithm.correction != "auto":
            return self.algorithm.correction
        return "truncate" if self.rollout.staleness else "none"

    @property
    def evaluation(self) -> EvalConfig:
        """`eval`, completed from `sampling`."""
        inherited = FROM_SAMPLING - self.eval.model_fields_set
        return self.eval.model_copy(update={key: getattr(self.sampling, key) for key in inherited})

    @property
    def portable(self) -> Self:
        """For another process, which may lack the code of the rewards and has another working directory."""
        changes: dict[str, Any] = {
            "model": _absolute(self.model),
            "algorithm.name": self.algorithm.reference,
            "output_dir": str(Path(self.output_dir).expanduser().absolute()),
        }
        for task in self.tasks.values():
            changes |= task.as_references()
        for role in self.namings:
            if python := getattr(role.section, "python", None):
                changes[f"{role.key}.python"] = str(Path(python).expanduser().absolute())
            if own := getattr(role.section, "model", None):
                changes[role.model_key] = _absolute(own)
        return self.updated(changes)

    @property
    def on_one_device(self) -> Self:
        """For an evaluation in this process, on the built-in engine."""
        changes: dict[str, Any] = {"runtime": "embedded", "ray.address": None, "rollout.engine": "builtin"}
        changes |= {"rollout.urls": (), "rollout.devices": 1, "rollout.tensor": 1}
        for role in self.namings:
            if role.kind == "grades":
                changes |= {f"{role.key}.devices": None, f"{role.key}.nodes": "auto"}
        return self.updated(changes)

    def training_only(self, role: Role) -> Self:
        """For the plan: as if a role that trains were the policy, and the only one."""
        others: dict[str, Any] = {"critic": None, "teacher": None, "scorers": {}, "rewards": (), "colocate": None}
        idle = {"algorithm.kl": 0, "algorithm.on_policy": 0, "eval.generate": False, "data.train": None}
        return self.updated({"train": role.section, **others, **idle})

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some dotted keys set. It is not checked, which is quick."""
        config = self
        for key, value in changes.items():
            config = _with(config, key.split("."), value)
        return config


def _with(section: Any, path: list[str], value: Any) -> Any:
    key, *rest = path
    if isinstance(section, tuple):
        return tuple(_with(item, rest, value) if at == int(key) else item for at, item in enumerate(section))
    if isinstance(section, dict):
        return section | {key: _with(section[key], rest, value) if rest else value}
    return section.model_copy(update={key: _with(getattr(section, key), rest, value) if rest else value})


def _absolute(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model
