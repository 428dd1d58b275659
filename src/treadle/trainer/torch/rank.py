"""The PyTorch back end's parts, put together."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.accelerator.compiling import CompiledLayers
from treadle.config import Config
from treadle.devices.accelerator import pick_dtype, prepare_device
from treadle.errors import InputError
from treadle.groups.world import World
from treadle.model import lora
from treadle.model.loading import load_model
from treadle.model.routing import Routing
from treadle.model.source import ModelSource, find_model
from treadle.trainer.activations import marked_layers
from treadle.trainer.frozen import frozen_models
from treadle.trainer.learner import Learner
from treadle.trainer.rank import Rank
from treadle.trainer.scorer import BodyScorer
from treadle.trainer.torch.body import TorchBody
from treadle.trainer.torch.optimizer import Optimizer
from treadle.trainer.torch.sharding import ALONE, Ranks, ShardedRanks
from treadle.trainer.torch.state import NamedState


class TrainerRank(Rank):
    def __init__(self, config: Config, source: ModelSource, steps: int, world: World | None = None) -> None:
        dtype, train = pick_dtype(config.precision, device := prepare_device()), config.train
        ranks = self._ranks = ShardedRanks(world, train, device) if world and world.size > 1 else ALONE
        adapt = functools.partial(lora.adapt, config=train.lora, seed=config.seed) if train.lora else None
        policy = self.policy = ranks.load(source, dtype, device, trains=not train.lora, adapt=adapt)
        if config.algorithm.router_replay != "none":
            policy.routing = Routing.of(policy)
        for key in ("activation_checkpointing", "compile"):
            if getattr(train, key) is True and not marked_layers(policy):
                raise InputError(f"train.{key}: {type(policy.model).__name__} does not mark its layers.")
        if train.compile is True:
            CompiledLayers(marked_layers(policy), dtype)
        body = TorchBody(policy, train, ranks)
        if train.activation_checkpointing is True:
            body.recompute()
        frozen = frozen_models(config.portable, body, lambda name: load_frozen(config, name, ranks))
        trained = {lora.stored_name(name): it for name, it in policy.model.named_parameters() if it.requires_grad}
        optimizer = self.optimizer = Optimizer(trained, _masters(source, trained), config.optimizer, ranks)
        state = NamedState(policy, optimizer, ranks, train.lora)
        scorer = BodyScorer(body, config.sampling.temperature)
        learner = Learner(scorer, optimizer, state, config.optimizer, steps, train.offload is True)
        super().__init__(learner, frozen, dtype, world)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"shards": self._ranks.shards}


def start_rank(config: Config, steps: int) -> TrainerRank:
    """In a worker's process."""
    return TrainerRank(config, find_model(config.model, config.trust_remote_code), steps, World.current)


def load_frozen(config: Config, name: str, ranks: Ranks = ALONE) -> TorchBody:
    """In the compute precision."""
    dtype = pick_dtype(config.precision, device := prepare_device())
    return TorchBody(
        ranks.load(find_model(name, config.trust_remote_code), dtype, device, trains=False), config.train, ranks
    )


def _masters(source: ModelSource, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that are not fp32, read again from the checkpoint so that none of its digits are lost."""
    names = [name for name, parameter in trained.items() if parameter.dtype != torch.float32]
    exact = dict(load_model(source, torch.float32).named_parameters()) if names else {}
    return {name: exact[name].detach().to(trained[name].device) for name in names}
