"""Estimates the bytes that each role holds on one device, in each phase of a step."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.accelerator.device import CPU_WORKSPACE, activation_memory, kept_logits, tile_elements
from treadle.config import Config
from treadle.config.learned import JudgeConfig
from treadle.config.roles import EngineConfig, Role
from treadle.engines.builtin.kv_cache import PREFILL_TOKENS
from treadle.engines.graders import JUDGE_RUNNING, batch_tokens
from treadle.launch.plan.sizes import Machine, Sizes
from treadle.model.quantize import stored_bytes
from treadle.trainer.backend import Budget, fitting, layer_bytes, token_bytes

PHASES = ("sampling", "training", "sync")
MIB = 1 << 20
CPU_PROCESS = 480 * MIB  # Python and its libraries.
GPU_PROCESS = 1024 * MIB  # A CUDA context and its communicators.
HOST_PROCESS = 2048 * MIB  # Beside a GPU: Python, and CUDA's libraries.
Parts = dict[str, float]  # Bytes, by what they hold.


@dataclass(frozen=True)
class Work:
    model: Sizes
    scorers: Mapping[str, Sizes]  # By role.
    prompt: int  # Tokens, in a typical one.
    longest: int  # Tokens, in the longest prompt and its completion.
    context: int  # Tokens, in the longest request. With a gateway, that can be more.
    own: int | None = None  # Tokens, in a typical row's own chat or pair, where nothing is sampled.


@dataclass(frozen=True)
class Estimate:
    config: Config
    work: Work
    machine: Machine

    def updated(self, changes: Mapping[str, Any]) -> "Estimate":
        return replace(self, config=self.config.updated(changes))

    @functools.cached_property
    def roles(self) -> dict[str, dict[str, Parts]]:
        """By role and phase, for those that have devices of this run's. A scorer inside the trainer counts there."""
        return {
            role.name: self._trainer() if role == self.config.trainer else self._other(role) for role in self._placed
        }

    def _other(self, role: Role) -> dict[str, Parts]:
        if role.kind != "trains":
            return self._grader(role) if role.kind == "grades" else self._engine(role)
        config = self.config.training_only(role)
        phases = Estimate(config, replace(self.work, model=self.work.scorers[role.name]), self.machine)._trainer()
        left_out = set() if self.config.distributed else {"process"}
        if role.name in self._trainer_pool:  # The two take turns, so the policy's passes stand for both.
            left_out |= {"activations", "head", "gathered"}
        return {phase: {k: v for k, v in parts.items() if k not in left_out} for phase, parts in phases.items()}

    @functools.cached_property
    def _placed(self) -> list[Role]:
        return [role for role in self.config.role_table.values() if role.owns_devices]

    @functools.cached_property
    def engine(self) -> Role | None:
        """The role that generates, unless its servers already run."""
        return next((role for role in self._placed if role.kind == "generates"), None)

    @functools.cached_property
    def _trainer_pool(self) -> tuple[str, ...]:
        return self.config.pool_of(self.config.trainer)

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
        graders = (it for it in self.config.roles_that("grades") if it.name in self._trainer_pool)
        each["frozen models"] += sum(self.work.scorers[it.name].parameters for it in graders) * self.machine.itemsize
        if kept := self._baseline + self._kept_by_engine() * self.config.colocated:
            each["delta sync"] = kept
        each["processes"] = HOST_PROCESS * (len(self._trainer_pool) if self.config.distributed else 1)
        return {name: size * train.devices / self.nodes(self._trainer_pool) for name, size in each.items()}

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
        return round(self.roles[self.engine.name]["sampling"]["cache"] / self.cached_bytes) if self.engine else 0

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
        assert self.engine
        phases = [phase for phase, parts in self.roles[self.engine.name].items() if "cache" in parts]
        return self._peak_of(self.config.pool_of(self.engine), phases)

    @property
    def checkpoint(self) -> int:
        """fp32 weights and two moments, of what trains."""
        others = (self.work.scorers[role.name] for role in self.config.roles_that("trains")[1:])
        return 12 * sum(model.trained for model in (self.work.model, *others))

    def nodes(self, names: Sequence[str]) -> int:
        """Of a pool."""
        pool = [self.config.roles[name] for name in names]
        packed = math.ceil(pool[0].workers / self.machine.node_devices)
        return next((it.nodes for it in pool if it.nodes != "auto"), packed)

    @property
    def on_gpu(self) -> bool:
        return self.machine.device.type != "cpu"

    @property
    def _process(self) -> int:
        return GPU_PROCESS if self.on_gpu else CPU_PROCESS

    @property
    def step_tokens(self) -> int:
        batch = self.config.batch
        return batch.prompts * (self.work.own or self.work.prompt + batch.samples * self.config.sampling.max_tokens)

    @property
    def _offloads(self) -> bool:
        return self.on_gpu and self.config.train.offload is True

    @property
    def _sleeps(self) -> bool:
        """Whether the trainer makes way for an engine in another process."""
        return self.config.distributed and self.config.sleep_level > 0

    @property
    def _staged(self) -> float:
        """One device's part of a checkpoint, on its way to the disk."""
        return 12 * self.work.model.trained / self.config.train.devices * bool(self.config.checkpoint.keep)

    @property
    def _sends_deltas(self) -> bool:
        return bool(self.config.distributed and self.engine) and self.config.sends_deltas(self.machine.itemsize < 4)

    @property
    def _baseline(self) -> float:
        """What one of the trainer's ranks keeps in host memory of the weights that it last sent."""
        if self.config.train.lora or not self._sends_deltas:
            return 0
        return self.work.model.parameters * self.machine.itemsize / self.config.train.devices

    def _kept_by_engine(self) -> float:
        """In host memory, for each of its devices. Adapters are taken to be on every weight."""
        config, whole = self.config, self.work.model.parameters * self.machine.itemsize
        if not self._sends_deltas:
            return 0
        return whole if config.rollout.engine != "builtin" else whole / config.rollout.tensor * bool(config.train.lora)

    def _peak_of(self, pool: Sequence[str], phases: Sequence[str]) -> int:
        return round(max(sum(sum(self.roles[role][phase].values()) for role in pool) for phase in phases))

    def _spread(self, model: Sizes) -> float:
        """The share of a model that one of the trainer's devices stores."""
        train = self.config.train
        if train.backend == "megatron":
            dense = (model.parameters - model.experts - model.ends) / train.tensor
            ends = (model.ends if train.pipeline == 1 else model.head) / train.tensor
            return ((dense + model.experts / train.expert) / train.pipeline + ends) / model.parameters
        here = train.devices // self.nodes(self._trainer_pool)
        fits = here > 1 and here % train.tensor == here % train.expert == 0
        return 1 / (train.shards if train.shards != "auto" else here if fits else train.devices)

    @property
    def state(self) -> Parts:
        """What the optimizer's step needs on a device, whatever the batch."""
        train, model, size = self.config.train, self.work.model, self.machine.itemsize
        share, sharded = self._spread(model), train.backend == "torch" and train.devices > 1
        stored = 4 if sharded and not train.lora else size
        masters = 4 if stored != 4 and not train.lora else 0
        base = (model.parameters - model.quantized) * stored + stored_bytes(model.quantized, train.quantize or 0)
        return {
            "weights": (base + model.adapters * 4) * share,
            "optimizer": model.trained * (8 + masters) * (1 / train.devices if train.backend == "megatron" else share),
            "gradients": model.trained * 4 * share,
        }

    def _frozen(self) -> list[float]:
        """The scorers inside the trainer. A model is loaded once, and the base of adapters not at all."""
        config = self.config
        inside = [role for role in config.roles_that("scores") if not role.section.workers]
        models = {role.model: self.work.scorers[role.name] for role in inside}
        loaded = [model for name, model in models.items() if not (config.train.lora and name == config.trainer.model)]
        return [model.parameters * self.machine.itemsize * self._spread(model) for model in loaded]

    def budget(self, share: float = 1) -> Budget:
        """Of a micro-batch, from that share of the memory that an update leaves to its activations."""
        config, machine = self.config, self.machine
        beside = [role for role in self._placed if role != config.trainer and role.name in self._trainer_pool]
        engines = sum(sum(self._other(role)["training"].values()) for role in beside)
        occupied = GPU_PROCESS + sum((self._in_passes() | self._beside_activations()).values()) + engines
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
        tokens, shape = max(min(most, own), self.work.longest), self.work.model.shape
        logits = 4 * min(tokens * shape.vocab_size, kept_logits(self.machine.device))
        copies = 1 + any(role.full_logits for role in config.roles_that("scores"))
        return token_bytes(train, shape, self.machine.itemsize) * tokens + logits * copies

    def _beside_activations(self) -> Parts:
        """The rest of what exists only in the middle of a pass."""
        config, model, train, size = self.config, self.work.model, self.config.train, self.machine.itemsize
        parts = {
            "head": 16 * tile_elements(self.machine.device) + (0 if train.lora else model.head * size / train.tensor)
        }
        for role in config.roles_that("scores"):
            if role.full_logits:
                parts["head"] += self.work.scorers[role.name].head * size
        if model.computed:  # Experts with adapters: the decoded weights, their sum with the products, and its gradient.
            parts["computed weights"] = model.computed * size * (3 if model.experts else 1)
        if train.backend == "torch" and train.devices > 1:
            layer = (model.parameters - model.experts - model.ends) / train.tensor + model.experts / train.expert
            parts["gathered"] = (model.ends + 2 * layer / model.layers) * (size if train.lora else size + 4)
        return parts

    def _trainer(self) -> dict[str, Parts]:
        config, frozen = self.config, self._frozen()
        always: Parts = {"process": self._process}
        last: Parts = {}
        working, idle = {"activations": self._activations()} | self._beside_activations(), self._in_passes()
        if config.train.backend == "torch" or self._sleeps:
            del idle["gradients"]
        if not self.on_gpu:  # Nothing can be offloaded, and the staged copy of a checkpoint is in the same memory.
            always["frozen models"] = sum(frozen)
            if baseline := self._baseline:
                always["delta sync"] = baseline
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
        syncs = self.config.distributed and self.config.generator
        return {"buckets": 2 * self.config.sync.bucket_bytes(self.machine.device.type)} if syncs else {}

    def _grader(self, role: Role) -> dict[str, Parts]:
        """It works at the end of sampling, while the engine still has its cache."""
        machine, model = self.machine, self.work.scorers[role.name]
        own: Parts = {"process": self._process} if self.config.distributed else {}
        weights: Parts = {"weights": model.parameters * machine.itemsize}
        each = layer_bytes(model.shape, machine.itemsize)
        if isinstance(role.section, JudgeConfig):
            tokens = role.section.cache_tokens if self.on_gpu else min(role.section.cache_tokens, 2 * self.step_tokens)
            logits = JUDGE_RUNNING * model.shape.vocab_size * (machine.itemsize + 4)
            working: Parts = {
                "cache": tokens * model.cached * machine.itemsize,
                "passes": PREFILL_TOKENS * each + logits,
            }
        else:
            working = {"passes": max(batch_tokens(machine.device), self.work.longest) * each}
        idle = own if self.on_gpu and self.config.sleeps(role) else own | weights
        return dict.fromkeys(PHASES, idle) | {"sampling": own | weights | working}

    def _engine(self, role: Role) -> dict[str, Parts]:
        config, machine, section = self.config, self.machine, role.section
        assert isinstance(section, EngineConfig)
        model = self.work.scorers.get(role.name, self.work.model)
        size, sleeps = machine.itemsize / section.tensor, config.sleeps(role)
        own: Parts = {"process": self._process} if config.distributed else {}
        if role.kind == "generates" and not self.on_gpu and (kept := self._kept_by_engine()):
            own["delta sync"] = kept
        shares_weights = role.kind == "generates" and not config.distributed
        weights: Parts = {} if shares_weights else {"weights": model.parameters * size}
        if role.kind == "scores" and section.engine == "builtin":
            return dict.fromkeys(PHASES, own | weights)
        cache = self._cache(section, model.cached * size, section.share(sleeps), sum(weights.values()))
        awake = own | weights | {"cache": cache}
        if role.kind == "scores":
            return dict.fromkeys(PHASES, awake)
        if section.engine == "builtin" and self.on_gpu:
            logits = section.max_running * model.shape.vocab_size * (machine.itemsize + 4)
            # Twice: those of a graph, and those of the eager pass that it is checked against.
            awake["passes"] = PREFILL_TOKENS * layer_bytes(model.shape, machine.itemsize) + 2 * logits
        elif section.engine == "builtin":
            packable = model.parameters - model.quantized * shares_weights
            awake["packed weights"] = min(packable * size, CPU_WORKSPACE)
        asleep = own | (weights if config.sleep_level == 1 else {})
        return {
            "sampling": awake,
            "training": asleep if sleeps else awake,
            "sync": (own | weights if sleeps else awake) | ({} if config.colocated else self._buckets()),
        }

    def _cache(self, role: EngineConfig, each: float, share: float, weights: float) -> float:
        """`each` is the bytes of a token. A cache that has no room for the longest request makes nothing fit."""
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
