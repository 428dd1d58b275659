"""The PyTorch back end's parts, put together."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.accelerator.graphs import CompiledLayers
from treadle.compat.transformers import checkpointable_layers
from treadle.config.roles import ModelSpec, TrainConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.computed import computed_weights
from treadle.model.loading import ModelSource, empty_model, find_model, load_model, named_skeleton
from treadle.model.quantize import quantize
from treadle.model.routing import Routing
from treadle.model.vision import freeze_tower
from treadle.records import HeadOutputs, Scores, Turn
from treadle.runtime.process_groups import World
from treadle.trainer.rank import Rank, TrainerSpec, frozen_models
from treadle.trainer.scorer import LocalScorer, offloaded
from treadle.trainer.torch.backend import TorchBackend
from treadle.trainer.torch.muon import hidden_matrices
from treadle.trainer.torch.optimizer import TorchOptimizer, TorchState
from treadle.trainer.torch.sharding import SINGLE_RANK, Ranks, ShardedRanks


class TrainerRank(Rank):
    optimizer: TorchOptimizer

    def __init__(self, spec: TrainerSpec, world: World | None = None) -> None:
        train = spec.train
        device = prepare_device()
        dtype = pick_dtype(spec.model.precision, device)
        source = _source(spec.model)
        ranks = self._ranks = ShardedRanks(world, train, device) if world and world.size > 1 else SINGLE_RANK
        adapt = functools.partial(_choose_what_trains, train, spec.seed)
        policy = self.policy = ranks.load(source, dtype, device, trains=not train.lora, adapt=adapt)
        if spec.replays_routing:
            policy.routing = Routing.of(policy)
        for key in ("activation_checkpointing", "compile"):
            if getattr(train, key) is True and not checkpointable_layers(policy):
                raise InputError(f"train.{key}: {type(policy.model).__name__} does not mark its layers.")
        if train.compile is True:
            CompiledLayers(checkpointable_layers(policy.model, tower=False), dtype)
        backend = TorchBackend(policy, train, ranks)
        if train.activation_checkpointing is True:
            backend.recompute()
        frozen = frozen_models(spec, backend, lambda model: load_frozen(model, train, ranks))
        trained = {lora.stored_name(name): it for name, it in policy.model.named_parameters() if it.requires_grad}
        hidden = hidden_matrices(empty_model(source, dtype)) if spec.optimizer.name == "muon" else set()
        optimizer = TorchOptimizer(trained, _masters(source, trained), spec.optimizer, ranks, hidden)
        plain = named_skeleton(source, dtype) if computed_weights(policy.model) else policy.model
        tensors = TorchState(policy, plain, optimizer, ranks, train.lora)
        super().__init__(spec, source, backend, optimizer, tensors, frozen, world)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"shards": self._ranks.shards}


def _source(model: ModelSpec) -> ModelSource:
    return replace(find_model(model.name, model.trust_remote_code), scalar=model.scalar)


def _choose_what_trains(train: TrainConfig, seed: int, model: Any) -> dict[str, Tensor]:
    adapters = lora.adapt(model, train.lora, seed, tower=train.trains_tower) if train.lora else {}
    if train.vision == "frozen" and not train.lora:
        freeze_tower(model)
    if train.quantize:
        quantize(model, train.quantize)
    return adapters


def start_rank(spec: TrainerSpec) -> TrainerRank:
    """In a worker's own process."""
    return TrainerRank(spec, World.current)


def load_frozen(model: ModelSpec, train: TrainConfig, ranks: Ranks = SINGLE_RANK) -> TorchBackend:
    """In the compute precision, and with the trainer's micro-batches."""
    device = prepare_device()
    policy = ranks.load(_source(model), pick_dtype(model.precision, device), device, trains=False)
    return TorchBackend(policy, train, ranks)


def _masters(source: ModelSource, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that are not fp32, read again from the checkpoint so that none of its digits are lost."""
    names = [name for name, parameter in trained.items() if parameter.dtype != torch.float32]
    exact = dict(load_model(source, torch.float32).named_parameters()) if names else {}
    return {name: exact[name].detach().to(trained[name].device) for name in names}


class ScorerReplica:
    """A frozen model, whole, on a device of its own. If it `sleeps`, it waits in host memory between calls."""

    def __init__(self, model: ModelSpec, train: TrainConfig, temperature: float, sleeps: bool) -> None:
        backend = load_frozen(model, train)
        self.scorer = offloaded(backend, temperature) if sleeps else LocalScorer(backend, temperature)

    def score(self, turns: Sequence[Turn], ask: HeadOutputs, role: str | None) -> Scores[NDArray[Any]]:
        return self.scorer.score(turns, ask)
