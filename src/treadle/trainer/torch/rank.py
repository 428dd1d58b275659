"""The PyTorch back end's parts, put together."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.compiling import CompiledLayers
from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.compat.transformers import checkpointable_layers
from treadle.config import Config
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.loading import load_model
from treadle.model.routing import Routing
from treadle.model.source import ModelSource, find_model
from treadle.records import HeadOutputs, Scores, Turn
from treadle.runtime.process_groups import World
from treadle.trainer.learner import LocalLearner
from treadle.trainer.rank import Rank
from treadle.trainer.scorer import LocalScorer, frozen_models, offloaded
from treadle.trainer.torch.backend import TorchBackend
from treadle.trainer.torch.optimizer import TorchOptimizer
from treadle.trainer.torch.sharding import SINGLE_RANK, Ranks, ShardedRanks
from treadle.trainer.torch.state import TorchState


class TrainerRank(Rank):
    def __init__(self, config: Config, source: ModelSource, steps: int, world: World | None = None) -> None:
        dtype, train = pick_dtype(config.precision, device := prepare_device()), config.train
        ranks = self._ranks = ShardedRanks(world, train, device) if world and world.size > 1 else SINGLE_RANK
        adapt = functools.partial(lora.adapt, config=train.lora, seed=config.seed) if train.lora else None
        policy = self.policy = ranks.load(source, dtype, device, trains=not train.lora, adapt=adapt)
        if config.algorithm.router_replay != "none":
            policy.routing = Routing.of(policy)
        for key in ("activation_checkpointing", "compile"):
            if getattr(train, key) is True and not checkpointable_layers(policy):
                raise InputError(f"train.{key}: {type(policy.model).__name__} does not mark its layers.")
        if train.compile is True:
            CompiledLayers(checkpointable_layers(policy), dtype)
        backend = TorchBackend(policy, train, ranks)
        if train.activation_checkpointing is True:
            backend.recompute()
        frozen = frozen_models(config.portable, backend, lambda name: load_frozen(config, name, ranks))
        trained = {lora.stored_name(name): it for name, it in policy.model.named_parameters() if it.requires_grad}
        optimizer = self.optimizer = TorchOptimizer(trained, _masters(source, trained), config.optimizer, ranks)
        state = TorchState(policy, optimizer, ranks, train.lora)
        scorer = LocalScorer(backend, config.sampling.temperature)
        learner = LocalLearner(scorer, optimizer, state, config.optimizer, steps, train.offload is True)
        super().__init__(learner, frozen, dtype, world)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"shards": self._ranks.shards}


def start_rank(config: Config, steps: int) -> TrainerRank:
    """In a worker's process."""
    return TrainerRank(config, find_model(config.model, config.trust_remote_code), steps, World.current)


def load_frozen(config: Config, name: str, ranks: Ranks = SINGLE_RANK) -> TorchBackend:
    """In the compute precision."""
    dtype = pick_dtype(config.precision, device := prepare_device())
    return TorchBackend(
        ranks.load(find_model(name, config.trust_remote_code), dtype, device, trains=False), config.train, ranks
    )


def _masters(source: ModelSource, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that are not fp32, read again from the checkpoint so that none of its digits are lost."""
    names = [name for name, parameter in trained.items() if parameter.dtype != torch.float32]
    exact = dict(load_model(source, torch.float32).named_parameters()) if names else {}
    return {name: exact[name].detach().to(trained[name].device) for name in names}


class TeacherReplica:
    def __init__(self, config: Config, longest: int) -> None:
        assert config.teacher is not None
        backend, shares_its_device = load_frozen(config, config.teacher.model), ("teacher",) not in config.pools
        self._scorer = (offloaded if shares_its_device else LocalScorer)(backend, config.sampling.temperature)

    def score(self, turns: Sequence[Turn], ask: HeadOutputs, model: str) -> Scores[NDArray[Any]]:
        return self._scorer.score(turns, ask)
