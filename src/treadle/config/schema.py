"""The config's keys, with their defaults and meanings. The larger sections have their own files."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from treadle.config.agents import Code, EpisodeConfig, GatewayConfig, check_agents, reference_to
from treadle.config.algorithm import AlgorithmConfig, check_recipe
from treadle.config.data import DataConfig
from treadle.config.layout import check_layout
from treadle.config.rewards import RewardConfig
from treadle.config.roles import (
    EngineConfig,
    RayConfig,
    RoleConfig,
    RolloutConfig,
    SyncConfig,
    TeacherConfig,
    TrainConfig,
)
from treadle.config.section import Beta, KeyProblem, OneOrMany, Section, Share, Text


class BatchConfig(Section):
    prompts: PositiveInt = 8
    """Prompts a step."""
    samples: PositiveInt = 8
    """Samples a prompt."""
    updates: PositiveInt = 1
    """Optimizer steps a rollout, each on its own part of the samples."""

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if self.updates > (total := self.prompts * self.samples):
            raise KeyProblem("updates", f"is {self.updates}, but a step has only {total} samples to split.")
        return self


class SamplingConfig(Section):
    max_tokens: PositiveInt = 256
    """The longest completion."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits, in the engine and the trainer alike."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens."""
    stop: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Strings that end a completion. The token that completes one is kept."""
    stop_ids: Annotated[tuple[NonNegativeInt, ...], OneOrMany] = ()
    """Token ids that end a completion, besides the model's own."""


class EvalConfig(SamplingConfig):
    """Sampling keys that are not given, other than the temperature, are taken from `sampling`."""

    every: NonNegativeInt = 0
    """Steps between evaluations. There is always one before the first step and one after the last."""
    samples: PositiveInt = 1
    """Samples a prompt. With several, pass@k is reported."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    pass_score: float = 1.0
    """For pass@k, a sample passes when the first reward scores it at least this."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise KeyProblem("samples", "is above 1, but greedy samples are all the same. Set eval.temperature too.")
        return self


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Where a linear or cosine schedule ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices only: norms and biases do not decay."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm. `null` turns that off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegativeFloat = 0
    """Steps of linear warm-up or, when below 1, their share of the run."""

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.min_lr > self.lr:
            raise KeyProblem("min_lr", f"is {self.min_lr}, which is above the peak rate, {self.lr}.")
        if self.min_lr and self.schedule == "constant":
            raise KeyProblem("min_lr", "has no effect on a constant schedule. Use a linear or cosine one.")
        return self


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints, or 0 for none between. The last step and a preemption always get one."""
    keep: NonNegativeInt = 2
    """How many of the newest to keep. With 0, none is ever written."""
    best: bool = False
    """Save at each evaluation too, and also keep the checkpoint with the highest mean reward over `data.eval`."""
    timeout: PositiveFloat = 1800
    """Seconds for one save."""
    allow_changes: bool = False
    """Resume although the settings or the data have changed. `--allow-changes` sets it."""


class RecoveryConfig(Section):
    restarts: NonNegativeInt = 5
    """How many times one command may replace an engine or restart the trainer."""
    silence: PositiveFloat = 120
    """Seconds for which a worker or a checkpoint's writer may give no sign of life, before it counts as frozen."""


class LogConfig(Section):
    samples: NonNegativeInt | Literal["all"] = 16
    """Episodes written to the run folder for each step, and for each set in an evaluation."""
    to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMany] = ()
    """Also send the metrics to `tensorboard`, `wandb` or both."""


class Config(Section):
    """A whole run. Sections can be given as dicts."""

    model: Text
    """A Hugging Face model: a hub id or a folder."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    output_dir: Text = "runs/default"
    """The run folder. For a config file, the default is `runs/` and the file's name."""
    seed: NonNegativeInt = 0
    """Decides the order of the prompts and every sample."""
    steps: PositiveInt | None = None
    """Rollouts to train on. With neither this nor `epochs`, 100."""
    epochs: PositiveFloat | None = None
    """Passes over the data, rounded up to whole steps."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the computation: `auto` is bf16 on a GPU that has it, else fp32. Master weights are always fp32."""
    data: DataConfig
    rewards: Annotated[tuple[RewardConfig, ...], OneOrMany] = ()
    agent: Code | None = None
    """What plays each episode: `file.py:function`, or the URL of an agent in another process."""
    tools: Annotated[tuple[Code, ...], OneOrMany] = ()
    """Functions that the model may call, each as `file.py:function`."""
    environment: Code | None = None
    """A class with `reset` and `step`, as `file.py:Class`."""
    episode: EpisodeConfig = EpisodeConfig()
    gateway: GatewayConfig = GatewayConfig()
    batch: BatchConfig = BatchConfig()
    sampling: SamplingConfig = SamplingConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    rollout: RolloutConfig = RolloutConfig()
    teacher: TeacherConfig | None = None
    colocate: tuple[tuple[str, ...], ...] | None = None
    """Lists of roles that share their devices. `null` is `[[train, rollout]]` for equal devices and no staleness."""
    runtime: Literal["auto", "embedded", "ray"] = "auto"
    """Where the roles run. `auto` is in this process while one device serves and `ray.address` is not set."""
    ray: RayConfig = RayConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @field_validator("eval")
    @classmethod
    def _eval_needs_data(cls, section: EvalConfig, info: Any) -> EvalConfig:
        if section.every and "data" in info.data and not info.data["data"].eval_sets:
            raise KeyProblem("every", "is set, but there is no data.eval to evaluate on.")
        return section

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        check_agents(self)
        check_recipe(self)
        if self.steps and self.epochs:
            raise KeyProblem("epochs", "and steps are both set. Keep one, or set the other to null.")
        if self.sampling.temperature == 0:
            raise KeyProblem("sampling.temperature", "is 0, so a prompt's samples would all be the same.")
        return self

    @model_validator(mode="after")
    def _can_pick_the_best(self) -> Self:
        if self.checkpoint.best and not (self.data.eval_sets and self.checkpoint.keep):
            raise KeyProblem("checkpoint.best", "needs data.eval to judge by, and checkpoint.keep above 0.")
        return self

    @model_validator(mode="after")
    def _can_be_placed(self) -> Self:
        check_layout(self)
        return self

    @property
    def roles(self) -> dict[str, RoleConfig]:
        """Those that have workers of their own."""
        roles: dict[str, RoleConfig] = {"train": self.train}
        if self.algorithm.on_policy:
            roles["rollout"] = self.rollout
        if self.teacher and self.teacher.workers:
            roles["teacher"] = self.teacher
        return roles

    @property
    def pools(self) -> list[tuple[str, ...]]:
        """The roles that share each set of devices."""
        asked = self.colocate
        if asked is None:
            alike = self.train.devices == self.rollout.devices and not (self.rollout.urls or self.rollout.staleness)
            asked = (("train", "rollout"),) if alike else ()
        shared = [tuple(role for role in pool if role in self.roles) for pool in asked]
        return [*filter(None, shared), *((role,) for role in self.roles if not any(role in pool for pool in shared))]

    @property
    def door(self) -> str | None:
        """Which key says how episodes are played, if they are more than one completion."""
        return next((key for key in ("agent", "tools", "environment") if getattr(self, key)), None)

    @property
    def rewarded(self) -> bool:
        return bool(self.rewards or self.agent or self.environment)

    @property
    def correction(self) -> str:
        """`algorithm.correction`, with `auto` decided."""
        asked = self.algorithm.correction
        return asked if asked != "auto" else "truncate" if self.rollout.staleness else "none"

    @property
    def devices(self) -> int:
        return sum(self.roles[pool[0]].workers for pool in self.pools)

    @property
    def on_ray(self) -> bool:
        workers = self.devices > 1 or bool(self.servers) or self.train.backend == "megatron"
        return workers or self.runtime == "ray" or self.ray.address is not None

    @property
    def joins_a_cluster(self) -> bool:
        return (self.ray.address or os.environ.get("RAY_ADDRESS") or "local") != "local"

    @property
    def colocated(self) -> bool:
        """Whether the trainer and the engines take turns on the same devices."""
        return any({"train", "rollout"} <= set(pool) for pool in self.pools)

    @property
    def sleep_level(self) -> int:
        """`rollout.sleep_level`, or 0 for roles apart, which never sleep."""
        return self.rollout.sleep_level if self.colocated else 0

    @property
    def servers(self) -> dict[str, EngineConfig]:
        """The roles whose engine is SGLang or vLLM."""
        return {name: it for name, it in self.roles.items() if isinstance(it, EngineConfig) and it.engine != "builtin"}

    @property
    def portable(self) -> "Config":
        """For another process, which may lack the code of the rewards and has another working directory."""
        changes: dict[str, Any] = {
            "model": _absolute(self.model),
            "output_dir": str(Path(self.output_dir).expanduser().absolute()),
            "rewards": tuple(RewardConfig(name=reward.reference) for reward in self.rewards),
            **{key: reference_to(code) for key in ("agent", "environment") if (code := getattr(self, key))},
            "tools": tuple(map(reference_to, self.tools)),
            "rollout": _anywhere(self.rollout),
            "teacher": self.teacher and _anywhere(self.teacher, model=_absolute(self.teacher.model)),
        }
        return self.model_copy(update=changes)

    @property
    def evaluation(self) -> EvalConfig:
        """`eval`, completed from `sampling`."""
        inherited = set(SamplingConfig.model_fields) - self.eval.model_fields_set - {"temperature"}
        return self.eval.model_copy(update={key: getattr(self.sampling, key) for key in inherited})


def _absolute(model: str) -> str:
    return str(folder.resolve()) if (folder := Path(model).expanduser()).is_dir() else model


def _anywhere(role: EngineConfig, **changes: str) -> EngineConfig:
    python = role.python and str(Path(role.python).expanduser().absolute())
    return role.model_copy(update={"python": python, **changes})
