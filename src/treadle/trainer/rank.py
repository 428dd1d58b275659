"""One rank of the trainer, on any back end: its models, and their side of sleep, sync and checkpoints."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator import matmul
from treadle.accelerator.choice import use_triton
from treadle.accelerator.device import release_device_memory
from treadle.accelerator.offload import Offload
from treadle.checkpoint.saver import CheckpointSaver
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import ModelSpec, TrainConfig
from treadle.config.schema import OptimizerConfig
from treadle.protocols import Loss
from treadle.records import Batch, HeadOutputs, Scores, Turn, Update
from treadle.runtime.process_groups import World
from treadle.trainer.backend import ModelBackend
from treadle.trainer.learner import LocalLearner
from treadle.trainer.scorer import LocalScorer, offloaded
from treadle.weight_sync.buckets import Spec
from treadle.weight_sync.endpoints import WeightSender


@dataclass(frozen=True)
class TrainerSpec:
    """All that a trainer's worker is told of the run."""

    model: ModelSpec
    train: TrainConfig
    optimizer: OptimizerConfig
    steps: int
    seed: int
    temperature: float
    replays_routing: bool
    frozen: Mapping[str, str]  # The model of each scoring role that is inside the trainer.


def frozen_models(
    spec: TrainerSpec, policy: ModelBackend, load: Callable[[ModelSpec], ModelBackend]
) -> dict[str, LocalScorer]:
    """By role. A model that has several roles is loaded once, and the base of adapters not at all."""

    @functools.cache
    def scorer(name: str) -> LocalScorer:
        if name == spec.model.name and spec.train.lora:
            return LocalScorer(policy, spec.temperature, policy.without_adapters)
        return offloaded(load(replace(spec.model, name=name)), spec.temperature)

    return {role: scorer(name) for role, name in spec.frozen.items()}


class Rank(WeightSender, CheckpointSaver):
    def __init__(
        self, learner: LocalLearner, frozen: dict[str, LocalScorer], dtype: torch.dtype, world: World | None
    ) -> None:
        self.learner, self.frozen, self._dtype, self._world = learner, frozen, dtype, world
        self._backend = learner.scorer.backend
        self.device = self._backend.device
        self.place = (world.rank, world.size) if world else (0, 1)
        learner.scorer.frozen = frozen
        self._model, self._gradients = Offload(keep=True), Offload(keep=False)

    def facts(self) -> dict[str, Any]:
        """What was chosen for this machine, and can change the rounding."""
        return {
            "device": self.device.type,
            "precision": "bf16" if self._dtype == torch.bfloat16 else "fp32",
            "path": "fast" if self._backend.packs else "plain",
            "kernels": "triton" if use_triton(self.device, self._dtype) else "torch",
            "micro_batch_tokens": self._backend.budget.tokens,
            "threads": torch.get_num_threads(),
            **({"matmul": matmul.choice()} if self.device.type == "cpu" else {}),
        }

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        return self.learner.update(batch, loss, step)

    def score(self, turns: Sequence[Turn], ask: HeadOutputs, role: str | None) -> Scores[NDArray[Any]]:
        return (self.frozen[role] if role else self.learner.scorer).score(turns, ask)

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

    def stage(self) -> None:
        with self.learner.resident():
            super().stage()

    def load(self, folder: Path) -> str | None:
        with self.learner.resident():
            return super().load(folder)

    def release_gradients(self) -> None:
        """Until `wake`. With them goes all that torch's allocator has kept of the update."""
        self._gradients.release(self.learner.optimizer.buffers())
        release_device_memory(self.device)

    def sleep(self) -> None:
        """Unless it offloads, there is room for its weights and its communicators to stay."""
        self.release_gradients()
        if self.learner.offloads:
            self._model.release(self._backend.parameters())
            if self._world:
                self._world.sleep()

    def wake(self) -> None:
        if self._world:
            self._world.wake()
        self._model.restore()
        self._gradients.restore()
        self.learner.optimizer.zero_grad()

    def specs(self) -> list[Spec]:
        return [Spec(name, *spec) for name, spec in self.learner.state.served()[0].items()]

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        return self.learner.state.served()[1]
