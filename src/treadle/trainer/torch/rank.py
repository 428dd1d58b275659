"""One rank of the trainer: the learner, any frozen models, and their side of sleep, sync and checkpoints."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.checkpoint.saver import Saving
from treadle.checkpoint.tensors import Shard
from treadle.config import Config
from treadle.devices import matmul
from treadle.devices.accelerator import pick_dtype, prepare_device
from treadle.devices.offload import Offload
from treadle.groups.world import World
from treadle.model import lora
from treadle.model.names import stored_tensors
from treadle.model.routing import Routing
from treadle.model.source import ModelSource, find_model
from treadle.protocols import Loss
from treadle.records import Ask, Batch, Scores, Turn, Update
from treadle.trainer.torch.frozen import frozen_models
from treadle.trainer.torch.learner import TorchLearner
from treadle.trainer.torch.sharding import ALONE, ShardedRanks
from treadle.weights.buckets import Spec
from treadle.weights.ends import Sending


class TrainerRank(Sending, Saving):
    def __init__(self, config: Config, source: ModelSource, steps: int, world: World | None = None) -> None:
        device = self.device = prepare_device()
        dtype, temperature = pick_dtype(config.precision, device), config.sampling.temperature
        self._world = world
        self._ranks = ALONE
        if world and world.size > 1:
            self.place, self._ranks = (world.rank, world.size), ShardedRanks(world, _shards(config, world), device)
        adapters = config.train.lora
        adapt = functools.partial(lora.adapt, config=adapters, seed=config.seed) if adapters else None
        self.policy = self._ranks.load(source, dtype, device, trains=not adapters, adapt=adapt)
        if config.algorithm.router_replay != "none":
            self.policy.routing = Routing(self.policy)
        self.frozen = frozen_models(config.portable, self.policy, self._ranks)
        self.learner = TorchLearner(
            source, self.policy, config.train, config.optimizer, temperature, steps, self._ranks
        )
        self.learner.scorer.teacher = self.frozen.get("teacher")
        self._parameters = stored_tensors(self.policy.model)
        self._model, self._optimizer = Offload(keep=True), Offload(keep=True)

    def facts(self) -> dict[str, Any]:
        """What was chosen for this machine, and can change the rounding."""
        return {
            "device": self.device.type,
            "precision": "bf16" if self.policy.dtype == torch.bfloat16 else "fp32",
            "path": "fast" if self.policy.abilities.packs else "plain",
            "micro_batch_tokens": self.learner.scorer.budget,
            "shards": self._ranks.shards,
            "threads": torch.get_num_threads(),
            **({"matmul": matmul.choice()} if self.device.type == "cpu" else {}),
        }

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        return self.learner.update(batch, loss, step)

    def score(self, turns: Sequence[Turn], ask: Ask, model: str) -> Scores[NDArray[Any]]:
        return (self.learner if model == "policy" else self.frozen[model]).score(turns, ask)

    def export(self, folder: Path, adapter: bool) -> OSError | None:
        """A full disk is the driver's to explain."""
        try:
            self.learner.export(folder, adapter)
        except OSError as error:
            return error
        return None

    def shards(self) -> list[Shard]:
        return self.learner.state.shards()

    def loaded(self) -> None:
        self.learner.optimizer.loaded()

    def offload_optimizer(self) -> None:
        self._optimizer.release(self.learner.optimizer.state())

    def sleep(self) -> None:
        self.offload_optimizer()
        self._model.release(self.policy.parameters())
        if self._world:
            self._world.sleep()

    def wake(self) -> None:
        if self._world:
            self._world.wake()
        self._model.restore()
        self._optimizer.restore()

    def specs(self) -> list[Spec]:
        return [
            Spec(part.name, part.geometry[0], self._wire_dtype(parameter))
            for name, parameter in self._parameters.items()
            for part in self.learner.state.parts[name]
        ]

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        return self.learner.state.stream(self._parameters, self.policy.dtype)

    def _wire_dtype(self, parameter: Tensor) -> torch.dtype:
        """That of the computation. A sharded parameter is the fp32 master, and is cast each time it is gathered."""
        return self.policy.dtype if isinstance(parameter, DTensor) else parameter.dtype


def start_rank(config: Config, steps: int) -> TrainerRank:
    """In a worker's process."""
    return TrainerRank(config, find_model(config.model, config.trust_remote_code), steps, World.current)


def _shards(config: Config, world: World) -> int:
    if config.train.shards != "auto":
        return config.train.shards
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    even = world.combine(here, dist.ReduceOp.MAX) == world.combine(here, dist.ReduceOp.MIN)
    return here if even and here > 1 else world.size
