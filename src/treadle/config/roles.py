"""The keys of the train, rollout and teacher roles, and of the cluster that they run on."""

from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from treadle.config.section import KeyProblem, OneOrMany, Section, Share, Text


class RoleConfig(Section):
    devices: PositiveInt = 1
    """Devices for this role. A device is a GPU or, where there is none, a process with its share of the cores."""
    nodes: PositiveInt | Literal["auto"] = "auto"
    """Nodes to spread them over evenly. `auto` packs them on as few as it can."""
    tensor: Literal[1] = 1
    """Degree of tensor parallelism."""
    expert: Literal[1] = 1
    """Degree of expert parallelism."""

    @model_validator(mode="after")
    def _spreads(self) -> Self:
        _require_divisor("nodes", self.nodes, self.devices or 1)
        return self


def _require_divisor(key: str, value: int | str, devices: int) -> None:
    if isinstance(value, int) and devices % value:
        divisors = ", ".join(str(n) for n in range(1, min(devices, 4096) + 1) if devices % n == 0)
        raise KeyProblem(
            key, f"is {value}, which does not divide the role's {devices} devices. Use one of: {divisors}."
        )


class LoraConfig(Section):
    rank: PositiveInt = 8
    """Of each adapter. Any `train.lora`, even `{}`, trains adapters and leaves the model's own weights frozen."""
    alpha: PositiveFloat = 32
    """An adapter's product is scaled by `alpha / rank`."""
    targets: Annotated[tuple[Text, ...], OneOrMany] = ("all-linear",)
    """The last parts of layers' names, such as `q_proj`. `all-linear` is each linear layer but the head and routers."""


class TrainConfig(RoleConfig):
    backend: Literal["torch"] = "torch"
    """What computes the gradients."""
    pipeline: Literal[1] = 1
    """Degree of pipeline parallelism."""
    context: Literal[1] = 1
    """Degree of context parallelism."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens in one forward pass. It changes memory and speed, never the gradient. One sample is never split."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    shards: PositiveInt | Literal["auto"] = "auto"
    """How many devices share one copy of the model. `auto` is a node's, if nodes have several each, or all."""
    lora: LoraConfig | None = None

    @model_validator(mode="after")
    def _shards_fit(self) -> Self:
        _require_divisor("shards", self.shards, self.devices)
        return self


class EngineConfig(RoleConfig):
    engine: Literal["builtin"] = "builtin"
    """What generates."""
    data: Literal[1] = 1
    """Degree of data parallelism inside one engine."""
    memory: Share | Literal["auto"] = "auto"
    """The share of the device's memory that the KV cache may take. `auto` is a quarter."""
    cache_tokens: PositiveInt | None = None
    """The KV cache's size in tokens, instead of `memory`."""
    max_running: PositiveInt = 256
    """The most samples that one engine decodes at once."""
    args: dict[str, Any] = {}
    """Extra arguments for the engine. The built-in one takes none."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.args:
            raise KeyProblem("args", "is set, but the built-in engine takes no extra arguments.")
        if self.cache_tokens and self.memory != "auto":
            raise KeyProblem("cache_tokens", "and `memory` both set the cache's size. Keep one.")
        return self


class RolloutConfig(EngineConfig):
    sleep_level: Literal[1, 2] = 1
    """What a colocated engine gives up while the trainer works: its cache, or its weights too."""
    staleness: Literal[0] = 0
    """How many steps the engines may lag behind the trainer."""


class TeacherConfig(EngineConfig):
    model: Text
    """A hub id or a folder, with the same tokens as `model`. Any `teacher` makes the run distil."""
    top_k: PositiveInt | None = None
    """Compare the two on this many of the teacher's likeliest tokens. `null` is the whole vocabulary."""
    devices: PositiveInt | None = None  # type: ignore[assignment]
    """Devices for replicas of the teacher, which take `rollout`'s engine keys. `null` keeps it inside the trainer."""

    @model_validator(mode="before")
    @classmethod
    def _bare_model(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_replicas(self) -> Self:
        if self.devices is None and (idle := set(self.changed()) - {"model", "top_k"}):
            raise KeyProblem(min(idle), "is for replicas, but the teacher is inside the trainer. Set teacher.devices.")
        if self.engine == "builtin" and (idle := set(self.changed()) & {"memory", "cache_tokens", "max_running"}):
            raise KeyProblem(min(idle), "has no effect: built-in teachers only score, and keep no cache.")
        return self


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
