"""One rank of the trainer: the learner, the reference model, and their side of sleep, sync and checkpoints."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from treadle.checkpoint.saver import Saving
from treadle.checkpoint.tensors import Shard
from treadle.config import Config
from treadle.devices import matmul
from treadle.devices.accelerator import pick_dtype, prepare_device
from treadle.devices.offload import Offload
from treadle.groups.world import World
from treadle.model.loading import load_policy
from treadle.model.source import ModelSource, find_model
from treadle.protocols import Loss
from treadle.records import Batch, Scores, Turn, Update
from treadle.trainer.torch.learner import TorchLearner
from treadle.trainer.torch.scorer import TorchScorer
from treadle.trainer.torch.sharding import ALONE, Ranks, ShardedRanks
from treadle.weights.buckets import Spec
from treadle.weights.ends import Sending


class TrainerRank(Sending, Saving):
    def __init__(self, config: Config, source: ModelSource, steps: int, world: World | None = None) -> None:
        device = self.device = prepare_device()
        dtype, temperature = pick_dtype(config.precision, device), config.sampling.temperature
        self._world = world
        if world and world.size > 1:
            self.place = (world.rank, world.size)
            self._ranks: Ranks = (sharded := ShardedRanks(world, _shards(config, world), device))
            self.policy = sharded.load(source, torch.float32, dtype)
            frozen = sharded.load(source, dtype, dtype) if config.algorithm.kl else None
        else:
            self._ranks = ALONE
            self.policy = load_policy(source, dtype, device)
            frozen = copy.deepcopy(self.policy) if config.algorithm.kl else None  # Before the learner adds its hooks.
        self.learner = TorchLearner(
            source, self.policy, config.train, config.optimizer, temperature, steps, self._ranks
        )
        self.reference = TorchScorer(frozen, temperature, self.learner.scorer.budget, self._ranks) if frozen else None
        self._parameters = dict(self.policy.model.named_parameters())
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

    def score(self, turns: Sequence[Turn], reference: bool) -> Scores[NDArray[np.float32]]:
        return (self.reference if reference and self.reference else self.learner).score(turns)

    def export(self, folder: Path) -> OSError | None:
        """A full disk is the driver's to explain."""
        try:
            self.learner.export(folder)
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
        self._model.release(
            [*self.policy.parameters(), *(self.reference.policy.parameters() if self.reference else ())]
        )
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
        for name, parameter in self._parameters.items():
            whole = self._ranks.gather(parameter, self.policy.dtype).contiguous()
            yield from ((part.name, part.of(whole)) for part in self.learner.state.parts[name])

    def _wire_dtype(self, parameter: Tensor) -> torch.dtype:
        """That of the computation. A sharded parameter is the fp32 master, and is cast each time it is gathered."""
        return self.policy.dtype if self._ranks.size > 1 else parameter.dtype


def start_rank(config: Config, steps: int) -> TrainerRank:
    """In a worker's process."""
    return TrainerRank(config, find_model(config.model, config.trust_remote_code), steps, World.current)


def _shards(config: Config, world: World) -> int:
    if config.train.shards != "auto":
        return config.train.shards
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    even = world.combine(here, dist.ReduceOp.MAX) == world.combine(here, dist.ReduceOp.MIN)
    return here if even and here > 1 else world.size
