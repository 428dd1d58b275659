"""What a role is, the keys that place each kind of role, and those of the cluster that they run on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from treadle.config.optimizer import CriticOptimizerConfig
from treadle.config.section import File, KeyProblem, OneOrMany, Section, Share, Text

RoleKind = Literal["trains", "generates", "scores", "grades"]
WHOLE_ENGINE_SHARE = 0.85  # Of a device that an engine has to itself: for its weights and its cache.


def base_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError("should be like http://host:30000. A key goes in TREADLE_ENGINE_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _url_or_file(url: str) -> str:
    """A file is named absolutely, since a worker has another working directory."""
    if path := re.fullmatch(r"file:(?://)?(.+)", url):
        return f"file:{Path(path[1]).expanduser().absolute()}"
    return base_url(url)


Url = Annotated[str, AfterValidator(base_url)]


class RoleConfig(Section):
    devices: PositiveInt = 1
    """Devices for this role. A device is a GPU or, where there is none, a process with its share of the cores."""
    nodes: PositiveInt | Literal["auto"] = "auto"
    """Nodes to spread them over evenly. `auto` packs them on as few as it can."""
    tensor: PositiveInt = 1
    """Degree of tensor parallelism."""
    expert: PositiveInt = 1
    """Degree of expert parallelism."""

    @model_validator(mode="after")
    def _spreads(self) -> Self:
        _require_divisor("nodes", self.nodes, self.devices or 1)
        return self

    @property
    def workers(self) -> int:
        return self.devices

    @property
    def span(self) -> int:
        """The devices in a row that work on the same tokens."""
        return self.tensor


def _require_divisor(key: str, value: int | str, devices: int) -> None:
    if isinstance(value, int) and devices % value:
        divisors = ", ".join(str(n) for n in range(1, min(devices, 4096) + 1) if devices % n == 0)
        raise KeyProblem(
            key, f"is {value}, which does not divide the {devices} devices that it has. Use one of: {divisors}."
        )


class LoraConfig(Section):
    rank: PositiveInt = 8
    """Of each adapter. Any `train.lora`, even `{}`, trains adapters and leaves the model's own weights frozen."""
    alpha: PositiveFloat = 32
    """An adapter's product is scaled by `alpha / rank`."""
    targets: Annotated[tuple[Text, ...], OneOrMany] = ("all-linear",)
    """Ends of names, such as `q_proj` or `experts`. `all-linear` is each linear layer but the head and routers."""
    init: Text | None = None
    """An adapter to go on training, which sets the keys above: peft's, a LoRA run's, or that of `RUN@STEP`."""


class TrainConfig(RoleConfig):
    backend: Literal["torch", "megatron"] = "torch"
    """What computes the gradients."""
    pipeline: PositiveInt = 1
    """Degree of pipeline parallelism, on Megatron."""
    context: PositiveInt = 1
    """Degree of context parallelism."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens in one forward pass. It changes memory and speed, never the gradient. One sample is never split."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute each layer in the backward pass, to save memory. `auto` is on where the plan needs it."""
    offload: bool | Literal["auto"] = "auto"
    """Keep the optimizer's state, and a sleeping trainer, in host memory. `auto` is on where the plan needs it."""
    compile: bool | Literal["auto"] = "auto"
    """On torch: `torch.compile` each layer. `auto` is on for a GPU whose steps are large enough to repay it."""
    shards: PositiveInt | Literal["auto"] = "auto"
    """On torch: how many devices share one copy of the model. `auto` is a node's, if it has several, or all."""
    vision: Literal["frozen", "train"] = "frozen"
    """Whether a vision tower and its projector train. With `lora`, they then get adapters too."""
    quantize: Literal[4, 8] | None = None
    """With `lora`: hold the frozen base's linear layers and experts in this many bits. 4 is NF4, as in QLoRA."""
    head: Literal["tokens", "score"] = "tokens"
    """`score` puts one number for each position in place of the next token's logits. `reward_model` sets it."""
    lora: LoraConfig | None = None

    @model_validator(mode="after")
    def _degrees_fit(self) -> Self:
        devices = left = self.devices or 1
        for key in ("tensor", "pipeline", "context"):
            _require_divisor(key, getattr(self, key), left)
            left //= getattr(self, key)
        _require_divisor("expert", self.expert, devices // self.pipeline)
        _require_divisor("shards", self.shards, devices)
        if self.backend == "megatron" and self.head == "score":
            raise KeyProblem("backend", "is megatron, but a critic or a reward model trains only on torch.")
        if self.backend == "megatron" and self.shards != "auto":
            raise KeyProblem("shards", "is for FSDP, which train.backend megatron does not use.")
        if self.backend == "megatron" and self.compile is True:
            raise KeyProblem("compile", "is for transformers' layers, which train.backend megatron does not use.")
        return self

    @model_validator(mode="after")
    def _torch_can(self) -> Self:
        if self.backend != "torch":
            return self
        if self.pipeline > 1:
            raise KeyProblem("pipeline", "is above 1, which needs train.backend: megatron.")
        if self.expert > 1 and self.expert % self.tensor:
            raise KeyProblem("expert", f"must be a multiple of train.tensor, {self.tensor}, on the torch back end.")
        if self.shards != "auto" and self.shards % (unit := max(self.tensor, self.expert)):
            raise KeyProblem("shards", f"must be a multiple of train.tensor and train.expert, so of {unit}.")
        return self

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        if self.quantize and not self.lora:
            raise KeyProblem("quantize", "is for a frozen base, so it needs train.lora. `train.lora: {}` will do.")
        clashes = {
            "train.backend: megatron": self.backend == "megatron",
            "train.tensor above 1": self.tensor > 1,
            "train.expert above 1": self.expert > 1,
            "train.compile": self.compile is True,
        }
        for what, asked in clashes.items():
            if self.quantize and asked:
                raise KeyProblem("quantize", f"does not work with {what}. Leave one of them out.")
        return self

    @property
    def trains_tower(self) -> bool:
        return self.vision == "train"

    @property
    def span(self) -> int:
        return self.tensor * self.context


class OwnModel:
    """For the section of a role that may name its own model. That name alone can stand for the section."""

    if TYPE_CHECKING:
        model: str | None
        revision: str | None

    @model_validator(mode="before")
    @classmethod
    def _bare_model(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_model(self) -> Self:
        if self.revision and not self.model:
            raise KeyProblem("revision", "is of this role's own `model`, which is not set.")
        return self


class CriticConfig(OwnModel, TrainConfig):
    """It also takes `train`'s keys, with their own defaults. Where one is `auto`, it follows the policy's trainer."""

    model: Text | None = None
    """A language model or a reward model with the same tokens as `model`. `null` is `model` itself."""
    revision: Text | None = None
    """Of the critic's own hub model."""
    devices: PositiveInt | None = None  # type: ignore[assignment]
    """Devices of its own. With `null` it takes turns with the policy on `train`'s."""
    head: Literal["score"] = "score"
    """A value for each position."""
    optimizer: CriticOptimizerConfig = CriticOptimizerConfig()
    warmup: NonNegativeInt = 0
    """Steps at the start in which only the critic learns."""

    def completed(self, train: TrainConfig) -> Self:
        keys = ("activation_checkpointing", "offload", "micro_batch_tokens")
        followed = {key: getattr(train, key) for key in keys if getattr(self, key) == "auto"}
        return self.model_copy(update={**followed, "devices": self.devices or train.devices})


class EngineConfig(RoleConfig):
    engine: Literal["builtin", "sglang", "vllm"] = "builtin"
    """What generates."""
    python: File | None = None
    """The Python, or the virtual environment, that has SGLang or vLLM. `null` is Treadle's own."""
    urls: Annotated[tuple[Annotated[str, AfterValidator(_url_or_file)], ...], OneOrMany] = ()
    """Servers that already run, in place of launching any. `file:servers.txt` lists `rollout`'s, and can change."""
    data: PositiveInt = 1
    """Degree of data parallelism inside one server, which takes `tensor` x `data` devices."""
    memory: Share | Literal["auto"] = "auto"
    """A share of the device, for the built-in cache (`auto` is what is left) or a server (0.85, or 0.7 colocated)."""
    cache_tokens: PositiveInt | None = None
    """The KV cache's size in tokens, instead of `memory`."""
    max_running: PositiveInt = 256
    """The most samples that one engine decodes at once."""
    args: dict[str, Any] = {}
    """More flags for a server, such as `{attention_backend: triton}`."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        changed = set(self.changed())
        if self.engine == "builtin" and (idle := changed & {"args", "python", "urls", "data", "expert"}):
            raise KeyProblem(
                min(idle), "is for a server, and the built-in engine is none. Set `engine` to sglang or vllm."
            )
        if self.urls and (idle := changed & set(EngineConfig.model_fields) - {"engine", "urls", "max_running"}):
            raise KeyProblem(min(idle), "is for launching a server, but `urls` names some that already run.")
        if self.fleet and (len(self.urls) > 1 or not isinstance(self, RolloutConfig)):
            raise KeyProblem("urls", "can name a file only for `rollout`, and then nothing else.")
        if self.cache_tokens and self.memory != "auto":
            raise KeyProblem("cache_tokens", "and `memory` both set the cache's size. Keep one.")
        return self

    @model_validator(mode="after")
    def _degrees_fit(self) -> Self:
        if self.devices:
            _require_divisor("tensor", self.tensor, self.devices)
            if self.devices % self.span:
                raise KeyProblem(
                    "data", f"makes a server of {self.span} devices, which does not divide {self.devices}."
                )
            if self.expert > 1 and (self.span % self.expert or (self.engine == "vllm" and self.expert != self.span)):
                raise KeyProblem(
                    "expert", f"is {self.expert}, but a server has {self.span} devices. Use 1 or {self.span}."
                )
        return self

    def share(self, colocated: bool = False) -> float:
        """`memory`, where the plan has left `auto`, as it does on a CPU."""
        if self.memory != "auto":
            return self.memory
        if self.engine == "builtin":
            return 0.25
        return 0.7 if colocated else WHOLE_ENGINE_SHARE

    @property
    def fleet(self) -> Path | None:
        """The file that lists the servers, if `urls` is one."""
        return next((Path(url.removeprefix("file:")) for url in self.urls if url.startswith("file:")), None)

    @property
    def span(self) -> int:
        """The devices of one replica."""
        return self.tensor * self.data

    @property
    def workers(self) -> int:
        return len(self.urls) or self.devices or 0


class RolloutConfig(EngineConfig):
    sleep_level: Literal[0, 1, 2] = 1
    """What a colocated engine gives up for the trainer: 1 its cache, 2 its weights too. With 0, nothing sleeps."""
    staleness: NonNegativeInt = 0
    """How many steps ahead the engines may sample while the trainer works. They need devices of their own."""
    drain: NonNegativeFloat = 0
    """Seconds for open requests to finish before a replica sleeps, syncs or leaves. The rest go on afterwards."""
    speculate: bool | Literal["auto"] = "auto"
    """Check drafted tokens in passes that have room. No sample changes. `auto` is on for a dense model on a CPU."""

    @model_validator(mode="after")
    def _can_speculate(self) -> Self:
        if self.speculate is True and self.engine != "builtin":
            raise KeyProblem("speculate", f"is for the built-in engine, and not for {self.engine}.")
        return self


class ScorerConfig(OwnModel, EngineConfig):
    model: Text | None = None
    """Of a frozen role that your algorithm asks for, with the same tokens as `model`. `null` is `model` itself."""
    revision: Text | None = None
    """Of this role's own hub model."""
    devices: PositiveInt | None = None  # type: ignore[assignment]
    """Devices for replicas of it, which take `rollout`'s engine keys. `null` keeps it inside the trainer."""

    @model_validator(mode="after")
    def _has_replicas(self) -> Self:
        changed = set(self.changed())
        if not self.workers and (idle := changed - {"model", "revision", "top_k"}):
            raise KeyProblem(min(idle), "is for replicas, but this role is inside the trainer. Set its `devices`.")
        if self.engine == "builtin" and (idle := changed & {"memory", "cache_tokens", "max_running", "tensor"}):
            raise KeyProblem(min(idle), "has no effect: a built-in scorer is whole on each device, and keeps no cache.")
        return self


class TeacherConfig(ScorerConfig):
    model: Text
    """A hub id or a folder, with the same tokens as `model`. Any `teacher` makes the run distil."""
    top_k: PositiveInt | None = None
    """Compare the two on the teacher's top k tokens. `null` is the whole vocabulary."""
    devices: PositiveInt | None = None
    """Devices for replicas of the teacher, which take `rollout`'s engine keys. `null` keeps it inside the trainer."""


@dataclass(frozen=True)
class Role:
    """One row of `Config.role_table`."""

    name: str
    kind: RoleKind
    model: str  # A folder, or a hub id with any revision after `@`.
    section: RoleConfig  # Its placement. With no workers of its own, it is inside the trainer.
    key: str  # Of that section.
    top_k: int | None = None  # How many top log-probabilities it is asked for.
    full_logits: bool = False  # Whether a loss reads its whole distribution, and so holds a copy of its head.
    privileged: bool = False  # Whether it reads a row's `teacher_prompt`.
    beside: str | None = None  # The role whose devices it shares, unless `colocate` places it.
    also: tuple[str, ...] = ()  # The keys of other sections that ask for the same model, and share it.

    @property
    def scalar(self) -> bool:
        """Whether its model has a score head."""
        return isinstance(self.section, TrainConfig) and self.section.head == "score"

    @property
    def owns_devices(self) -> bool:
        """False inside the trainer, and for servers that already run."""
        return self.section.workers > 0 and not getattr(self.section, "urls", ())

    @property
    def model_key(self) -> str:
        """The key that names its model."""
        return f"{self.key}.model" if getattr(self.section, "model", None) else "model"


@dataclass(frozen=True)
class ModelSpec:
    """How a worker loads a role's model."""

    name: str
    trust_remote_code: bool
    precision: str
    scalar: bool = False


class RayConfig(Section):
    address: Text | None = None
    """A cluster to join, as `host:port` or `auto`. Without it or `RAY_ADDRESS`, a private Ray is started."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """What to reserve. `auto` is GPUs if the cluster has any now, so say `gpu` to one that scales up from none."""
    wait: NonNegativeFloat = 0
    """Seconds to wait for devices, on a cluster that scales up."""
    timeout: PositiveFloat = 1800
    """Seconds for any one collective or call on a worker, such as a whole update."""


class SyncConfig(Section):
    transport: Literal["auto", "shared", "broadcast", "disk"] = "auto"
    """How weights reach the engines. `auto` is shared memory or CUDA IPC when colocated, and a broadcast when apart."""
    bucket_mb: PositiveFloat | Literal["auto"] = "auto"
    """MiB of weights that travel at a time. `auto` is 512 on a GPU and 64 on a CPU."""
    delta: bool | Literal["auto"] = "auto"
    """Send only what changed, or with LoRA only the adapters. `auto` does so to built-in engines that are apart."""

    def bucket_bytes(self, device: str) -> int:
        usual = 64 if device == "cpu" else 512
        return int((usual if self.bucket_mb == "auto" else self.bucket_mb) * 2**20)
