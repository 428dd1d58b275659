"""Estimates the bytes that each role holds on one device, in each phase of a step."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.accelerator.device import CPU_WORKSPACE, activation_memory, tile_elements
from treadle.config import Config
from treadle.config.roles import EngineConfig
from treadle.engines.builtin.block_table import PREFILL_TOKENS
from treadle.launch.plan.sizes import Machine, Sizes
from treadle.trainer.budget import Budget, fitting, layer_bytes, token_bytes

PHASES = ("sampling", "training", "sync")
MIB = 1 << 20
PROCESS = {"cpu": 480 * MIB, "cuda": 1024 * MIB}  # Python and its libraries, or a CUDA context and its communicators.
HOST_PROCESS = 2048 * MIB  # Beside a GPU: Python, and CUDA's libraries.
Parts = dict[str, float]  # Bytes, by what they hold.


@dataclass(frozen=True)
class Work:
    model: Sizes
    teacher: Sizes | None
    prompt: int  # Tokens, in a typical one.
    longest: int  # Tokens, in the longest prompt and its completion.
    context: int  # Tokens, in the longest request. With a gateway, that can be more.


@dataclass(frozen=True)
class Estimate:
    config: Config
    work: Work
    machine: Machine

    @functools.cached_property
    def roles(self) -> dict[str, dict[str, Parts]]:
        roles = {"train": self._trainer()}
        for name, role in self.config.roles.items():
            if isinstance(role, EngineConfig) and not role.urls:
                roles[name] = self._engine(name)
        return roles

    @property
    def pools(self) -> dict[tuple[str, ...], int]:
        """The peak on a device of each."""
        return {pool: self._peak_of(pool, PHASES) for pool in self.config.pools if pool[0] in self.roles}

    @property
    def peak(self) -> int:
        """Of one GPU, or else of all the processes together."""
        if self.on_gpu:
            return max(self.pools.values())
        return sum(peak * self.config.roles[pool[0]].devices for pool, peak in self.pools.items())

    @property
    def fits(self) -> bool:
        return self.peak <= self.machine.memory and self.host_fits

    @property
    def host(self) -> Parts:
        """The host memory of one of the trainer's nodes, if it has GPUs. All but the processes' own is pinned."""
        if not self.on_gpu:
            return {}
        train, state = self.config.train, self.state
        offloaded = (state["optimizer"] + state["weights"] * self._sleeps) * self._offloads
        each = {"offloaded": offloaded, "frozen models": sum(self._frozen()), "checkpoint": self._staged}
        each["processes"] = HOST_PROCESS * (len(self._pool_of("train")) if self.config.on_ray else 1)
        return {name: size * train.devices / self.nodes("train") for name, size in each.items()}

    @property
    def host_fits(self) -> bool:
        return sum(self.host.values()) <= self.machine.host_memory

    @property
    def cached_bytes(self) -> float:
        """Of one token, on one of the engine's devices."""
        return max(self.work.model.cached * self.machine.itemsize / self.config.rollout.tensor, 1)

    @property
    def cache_tokens(self) -> int:
        """In one replica of the engine."""
        return round(self.roles["rollout"]["sampling"]["cache"] / self.cached_bytes) if "rollout" in self.roles else 0

    @property
    def wanted_cache_tokens(self) -> float:
        """With which no sample of a step would wait for room."""
        batch, rollout = self.config.batch, self.config.rollout
        return self.step_tokens * min(
            rollout.span / rollout.devices, rollout.max_running / (batch.prompts * batch.samples)
        )

    @property
    def peak_beside_cache(self) -> int:
        """On the engine's devices, while it has its cache."""
        phases = [phase for phase, parts in self.roles["rollout"].items() if "cache" in parts]
        return self._peak_of(self._pool_of("rollout"), phases)

    @property
    def checkpoint(self) -> int:
        """fp32 weights and two moments, of what trains."""
        return 12 * self.work.model.trained

    def nodes(self, role: str) -> int:
        pool = [self.config.roles[name] for name in self._pool_of(role)]
        packed = math.ceil(pool[0].workers / self.machine.node_devices)
        return next((it.nodes for it in pool if it.nodes != "auto"), packed)

    @property
    def on_gpu(self) -> bool:
        return self.machine.device.type == "cuda"

    @property
    def step_tokens(self) -> int:
        batch = self.config.batch
        return batch.prompts * (self.work.prompt + batch.samples * self.config.sampling.max_tokens)

    @property
    def _offloads(self) -> bool:
        return self.on_gpu and self.config.train.offload is True

    @property
    def _sleeps(self) -> bool:
        """Whether the trainer makes way for an engine in another process."""
        return self.config.on_ray and self.config.sleep_level > 0

    @property
    def _staged(self) -> float:
        """One device's part of a checkpoint, on its way to the disk."""
        return self.checkpoint / self.config.train.devices * bool(self.config.checkpoint.keep)

    def _pool_of(self, role: str) -> tuple[str, ...]:
        return next(pool for pool in self.config.pools if role in pool)

    def _peak_of(self, pool: Sequence[str], phases: Sequence[str]) -> int:
        return round(max(sum(sum(self.roles[role][phase].values()) for role in pool) for phase in phases))

    def _spread(self, model: Sizes) -> float:
        """The share of a model that one of the trainer's devices stores."""
        train = self.config.train
        if train.backend == "megatron":
            dense = (model.parameters - model.experts - model.ends) / train.tensor
            ends = (model.ends if train.pipeline == 1 else model.head) / train.tensor
            return ((dense + model.experts / train.expert) / train.pipeline + ends) / model.parameters
        here = train.devices // self.nodes("train")
        fits = here > 1 and here % train.tensor == here % train.expert == 0
        return 1 / (train.shards if train.shards != "auto" else here if fits else train.devices)

    @property
    def state(self) -> Parts:
        """What the optimizer's step needs on a device, whatever the batch."""
        train, model, size = self.config.train, self.work.model, self.machine.itemsize
        share, sharded = self._spread(model), train.backend == "torch" and train.devices > 1
        stored = 4 if sharded and not train.lora else size
        masters = 4 if stored != 4 and not train.lora else 0
        return {
            "weights": (model.parameters * stored + model.adapters * 4) * share,
            "optimizer": model.trained * (8 + masters) * (1 / train.devices if train.backend == "megatron" else share),
            "gradients": model.trained * 4 * share,
        }

    def _frozen(self) -> list[float]:
        config, work = self.config, self.work
        wanted = {config.model: work.model} if config.algorithm.kl else {}
        if config.teacher and work.teacher and "teacher" not in config.roles:
            wanted[config.teacher.model] = work.teacher
        loaded = [model for name, model in wanted.items() if not (config.train.lora and name == config.model)]
        return [model.parameters * self.machine.itemsize * self._spread(model) for model in loaded]

    def budget(self, share: float = 1) -> Budget:
        """Of a micro-batch, from that share of the memory that an update leaves to its activations."""
        config, machine, pool = self.config, self.machine, self._pool_of("train")
        engines = sum(sum(self._engine(name)["training"].values()) for name in pool if name != "train")
        occupied = PROCESS["cuda"] + sum((self._in_passes() | self._beside_activations()).values()) + engines
        memory = int(share * activation_memory(machine.device, int(occupied), machine.memory))
        return fitting(
            config.train, token_bytes(config.train, self.work.model.shape, machine.itemsize), machine.device, memory
        )

    def _in_passes(self) -> Parts:
        return {name: size for name, size in self.state.items() if name != "optimizer" or not self._offloads}

    def _activations(self) -> float:
        config, train, budget = self.config, self.config.train, self.budget()
        most = budget.tokens + self.work.prompt * budget.elastic
        own = self.step_tokens // config.batch.updates // (train.devices // train.span // train.pipeline)
        return token_bytes(train, self.work.model.shape, self.machine.itemsize) * max(min(most, own), self.work.longest)

    def _beside_activations(self) -> Parts:
        """The rest of what exists only in the middle of a pass."""
        config, model, train, size = self.config, self.work.model, self.config.train, self.machine.itemsize
        parts = {
            "head": 16 * tile_elements(self.machine.device) + (0 if train.lora else model.head * size / train.tensor)
        }
        if config.algorithm.name == "gkd" and self.work.teacher and config.teacher and not config.teacher.top_k:
            parts["head"] += self.work.teacher.head * size
        if train.backend == "torch" and train.devices > 1:
            layer = (model.parameters - model.experts - model.ends) / train.tensor + model.experts / train.expert
            parts["gathered"] = (model.ends + 2 * layer / model.layers) * (size if train.lora else size + 4)
        return parts

    def _trainer(self) -> dict[str, Parts]:
        config, frozen = self.config, self._frozen()
        always: Parts = {"process": PROCESS[self.machine.device.type]}
        last: Parts = {}
        working, idle = {"activations": self._activations()} | self._beside_activations(), self._in_passes()
        if config.train.backend == "torch" or self._sleeps:
            del idle["gradients"]
        if not self.on_gpu:  # Nothing can be offloaded, and the staged copy of a checkpoint is in the same memory.
            always["frozen models"] = sum(frozen)
            saving = config.checkpoint
            midway = saving.best or 0 < saving.every < (config.steps or math.inf)  # The copy stays, once it is made.
            (always if midway else last)["checkpoint"] = self._staged
        elif max(frozen, default=0) > sum(working.values()):  # One at a time is brought in, before the update.
            working = {"frozen models": max(frozen)}
        return {
            "sampling": always | ({} if self._sleeps and self._offloads else idle),
            # The passes, or the optimizer's step.
            "training": always | max(self._in_passes() | working, self.state, key=lambda parts: sum(parts.values())),
            "sync": always | last | idle | self._buckets(),
        }

    def _buckets(self) -> Parts:
        syncs = self.config.on_ray and "rollout" in self.config.roles
        return {"buckets": 2 * self.config.sync.bucket_bytes(self.machine.device.type)} if syncs else {}

    def _engine(self, name: str) -> dict[str, Parts]:
        config, machine, role = self.config, self.machine, self.config.roles[name]
        assert isinstance(role, EngineConfig)
        model = self.work.teacher if name == "teacher" and self.work.teacher else self.work.model
        beside = "train" in self._pool_of(name)
        sleeps, size = beside and (name == "teacher" or config.sleep_level > 0), machine.itemsize / role.tensor
        own: Parts = {"process": PROCESS[machine.device.type]} if config.on_ray else {}
        weights: Parts = {"weights": model.parameters * size} if config.on_ray else {}
        cache = self._cache(name, role, model.cached * size, role.share(sleeps), sum(weights.values()))
        awake = own | weights | {"cache": cache}
        if name == "rollout" and role.engine == "builtin" and self.on_gpu:
            logits = (
                2 * role.max_running * model.shape.vocab_size * (machine.itemsize + 4)
            )  # A graph's, and a rehearsal's.
            awake["passes"] = PREFILL_TOKENS * layer_bytes(model.shape, machine.itemsize) + logits
        elif name == "rollout" and role.engine == "builtin":
            awake["packed weights"] = min(model.parameters * size, CPU_WORKSPACE)
        if name == "teacher":
            return dict.fromkeys(PHASES, awake)
        return {
            "sampling": awake,
            "training": own | (weights if config.sleep_level == 1 else {}) if sleeps else awake,
            "sync": (own | weights if sleeps else awake) | ({} if beside else self._buckets()),
        }

    def _cache(self, name: str, role: EngineConfig, each: float, share: float, weights: float) -> float:
        """`each` is the bytes of a token. A cache that has no room for the longest request makes nothing fit."""
        if role.engine == "builtin" and name == "teacher":
            return 0
        allowed = share * self.machine.memory - (0 if role.engine == "builtin" else weights)
        allowed = role.cache_tokens * each if role.cache_tokens else allowed
        if allowed < each * self.work.longest:
            return self.machine.memory
        if role.engine != "builtin":
            return allowed if self.on_gpu else each * (1 << 15)
        # A GPU's is made whole, and a CPU's doubles as it fills.
        tokens = (
            role.max_running * self.work.context if self.on_gpu else 2 * self.step_tokens * role.tensor / role.devices
        )
        return min(each * tokens, allowed)
