"""Estimates the bytes that each role holds on one device, in each phase of a step."""

import math
from dataclasses import dataclass

import torch

from treadle.config import Config
from treadle.config.roles import EngineConfig
from treadle.devices.accelerator import CPU_WORKSPACE, activation_memory, tile_elements
from treadle.launch.plan.sizes import Sizes
from treadle.trainer.budget import fitting, token_bytes

PHASES = ("sampling", "training", "sync")
MIB = 1 << 20
PROCESS = {"cpu": 480 * MIB, "cuda": 1024 * MIB}  # Python and its libraries, or a CUDA context and its communicators.
Parts = dict[str, float]  # Bytes, by what they hold.


@dataclass(frozen=True)
class Machine:
    device: torch.device
    memory: int  # Of one GPU, or of the whole machine where it has none.
    itemsize: int  # Of the computation.
    node_devices: int


@dataclass(frozen=True)
class Work:
    model: Sizes
    teacher: Sizes | None
    prompt: int  # Tokens, in a typical one.
    longest: int  # Tokens, in the longest prompt and its completion.


@dataclass(frozen=True)
class Estimate:
    config: Config
    work: Work
    machine: Machine

    @property
    def roles(self) -> dict[str, dict[str, Parts]]:
        roles = {"train": self._trainer()}
        for name, role in self.config.roles.items():
            if isinstance(role, EngineConfig) and not role.urls:
                roles[name] = self._engine(name, role)
        return roles

    @property
    def pools(self) -> dict[tuple[str, ...], int]:
        """The peak on a device of each."""
        roles = self.roles
        return {
            pool: round(max(sum(sum(roles[role][phase].values()) for role in pool) for phase in PHASES))
            for pool in self.config.pools
            if pool[0] in roles
        }

    @property
    def peak(self) -> int:
        """Of one GPU, or else of all the processes together."""
        if self._on_gpu:
            return max(self.pools.values())
        return sum(peak * self.config.roles[pool[0]].devices for pool, peak in self.pools.items())

    @property
    def checkpoint(self) -> int:
        """fp32 weights and two moments, of what trains."""
        return 12 * self.work.model.trained

    def nodes(self, role: str) -> int:
        pool = [self.config.roles[name] for name in next(pool for pool in self.config.pools if role in pool)]
        packed = math.ceil(pool[0].workers / self.machine.node_devices)
        return next((it.nodes for it in pool if it.nodes != "auto"), packed)

    @property
    def _on_gpu(self) -> bool:
        return self.machine.device.type == "cuda"

    def _step_tokens(self) -> int:
        batch = self.config.batch
        return batch.prompts * (self.work.prompt + batch.samples * self.config.sampling.max_tokens)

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

    def _state(self) -> Parts:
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

    def _working(self, occupied: float) -> Parts:
        """What exists only in the middle of an update."""
        config, model, machine = self.config, self.work.model, self.machine
        train, size = config.train, machine.itemsize
        each = token_bytes(train, model.shape, size)
        budget = fitting(train, each, machine.device, activation_memory(machine.device, int(occupied), machine.memory))
        most = budget.tokens + self.work.prompt * budget.elastic
        own = self._step_tokens() // config.batch.updates // (train.devices // train.span // train.pipeline)
        parts: Parts = {"activations": each * max(min(most, own), self.work.longest)}
        parts["head"] = 16 * tile_elements(machine.device) + (0 if train.lora else model.head * size / train.tensor)
        if config.algorithm.name == "gkd" and self.work.teacher and config.teacher and not config.teacher.top_k:
            parts["head"] += self.work.teacher.head * size
        if train.backend == "torch" and train.devices > 1:
            layer = (model.parameters - model.experts - model.ends) / train.tensor + model.experts / train.expert
            parts["gathered"] = (model.ends + 2 * layer / model.layers) * (size if train.lora else size + 4)
        return parts

    def _trainer(self) -> dict[str, Parts]:
        config, state, frozen = self.config, self._state(), self._frozen()
        always: Parts = {"process": PROCESS[self.machine.device.type]}
        last: Parts = {}
        working, idle = self._working(sum(state.values())), dict(state)
        if config.train.backend == "torch":
            del idle["gradients"]
        if not self._on_gpu:  # Nothing can be offloaded, and the staged copy of a checkpoint is in the same memory.
            always["frozen models"] = sum(frozen)
            saving = config.checkpoint
            midway = saving.best or 0 < saving.every < (config.steps or math.inf)  # The copy stays, once it is made.
            (always if midway else last)["checkpoint"] = self.checkpoint / config.train.devices * bool(saving.keep)
        elif max(frozen, default=0) > sum(working.values()):  # One at a time is brought in, before the update.
            working = {"frozen models": max(frozen)}
        sleeps = self._on_gpu and config.on_ray and config.colocated
        return {
            "sampling": always | ({} if sleeps else idle),
            "training": always | state | working,
            "sync": always | last | ({"weights": state["weights"]} if sleeps else idle) | self._buckets(),
        }

    def _buckets(self) -> Parts:
        syncs = self.config.on_ray and "rollout" in self.config.roles
        return {"buckets": 2 * self.config.sync.bucket_bytes(self.machine.device.type)} if syncs else {}

    def _engine(self, name: str, role: EngineConfig) -> dict[str, Parts]:
        config, machine = self.config, self.machine
        model = self.work.teacher if name == "teacher" and self.work.teacher else self.work.model
        beside = any({"train", name} <= set(pool) for pool in config.pools)
        each = model.cached * machine.itemsize / role.tensor
        own: Parts = {"process": PROCESS[machine.device.type]} if config.on_ray else {}
        weights: Parts = {"weights": model.parameters * machine.itemsize / role.tensor} if config.on_ray else {}
        awake = own | weights | {"cache": self._cache(name, role, each, role.share(beside), sum(weights.values()))}
        if name == "rollout" and role.engine == "builtin" and not self._on_gpu:
            awake["packed weights"] = min(model.parameters * machine.itemsize / role.tensor, CPU_WORKSPACE)
        if name == "teacher":
            return dict.fromkeys(PHASES, awake)
        asleep = own | (weights if config.rollout.sleep_level == 1 else {})
        return {
            "sampling": awake,
            "training": asleep if beside else awake,
            "sync": (own | weights if beside else awake) | ({} if beside else self._buckets()),
        }

    def _cache(self, name: str, role: EngineConfig, each: float, share: float, weights: float) -> float:
        """`each` is the bytes of a token. A cache that has no room for the longest request makes nothing fit."""
        if role.engine == "builtin" and name == "teacher":
            return 0
        allowed = share * self.machine.memory - (0 if role.engine == "builtin" else weights)
        allowed = role.cache_tokens * each if role.cache_tokens else allowed
        if allowed < each * self.work.longest:
            return self.machine.memory
        if role.engine == "builtin":  # It doubles as it fills.
            return min(2 * each * self._step_tokens() * role.tensor / role.devices, allowed)
        return allowed if self._on_gpu else each * (1 << 15)
