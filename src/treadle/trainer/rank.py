"""One rank of the trainer, on any back end: a batch and a loss move its weights. It also sleeps, syncs and saves."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator import matmul
from treadle.accelerator.choice import use_triton
from treadle.accelerator.device import pick_dtype, precise, precision_of, release_device_memory
from treadle.accelerator.repeatable import repeatable
from treadle.accelerator.transfers import Download, Offload, local, upload
from treadle.algorithms.reporting import ReportingLoss, Totals
from treadle.checkpoint.export import in_dtype, write_adapter, write_weights
from treadle.checkpoint.saver import CheckpointSaver
from treadle.checkpoint.tensors import Shard
from treadle.config.optimizer import OptimizerConfig
from treadle.config.roles import ModelSpec, TrainConfig
from treadle.errors import InputError
from treadle.model.loading import ModelSource, decoder_path
from treadle.model.lora import exported_names
from treadle.model.original import completed, never_loaded
from treadle.protocols import Loss
from treadle.records import LOGPROBS_ONLY, Batch, HeadOutputs, PackedBatch, Scores, Turn, Update
from treadle.runtime.process_groups import World
from treadle.system.urls import Location
from treadle.trainer.backend import ModelBackend, NamedTensors, Optimizer
from treadle.trainer.loss_scale import loss_scales
from treadle.trainer.scorer import LocalScorer, offloaded
from treadle.weight_sync.buckets import Spec, WeightSlice
from treadle.weight_sync.sender import WeightSender

LazyResult = Callable[[], tuple[float, Scores[NDArray[Any]]]]  # Waits for the loss and the scores.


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
    export_dtype: str


def frozen_models(
    spec: TrainerSpec, policy: ModelBackend, load: Callable[[ModelSpec], ModelBackend]
) -> dict[str, LocalScorer]:
    """By role. A model that has several roles is loaded once, and the base of adapters not at all."""

    @functools.cache
    def scorer(name: str) -> LocalScorer:
        if spec.train.lora and name == spec.train.lora.init:
            first = [tensor.clone() for tensor in _trained(policy)]
            return LocalScorer(policy, spec.temperature, functools.partial(_set_back, policy, first))
        if name == spec.model.name and spec.train.lora:
            return LocalScorer(policy, spec.temperature, policy.without_adapters)
        return offloaded(load(replace(spec.model, name=name, scalar=False)), spec.temperature)

    return {role: scorer(name) for role, name in spec.frozen.items()}


def _trained(policy: ModelBackend) -> list[Tensor]:
    return [local(parameter.detach()) for parameter in policy.parameters() if parameter.requires_grad]


@contextlib.contextmanager
def _set_back(policy: ModelBackend, first: Sequence[Tensor]) -> Iterator[None]:
    """Meanwhile, this rank's share of what trains has its `first` values."""

    def assign(values: Sequence[Tensor]) -> None:
        for tensor, value in zip(_trained(policy), values, strict=True):
            tensor.copy_(value)

    present = [tensor.clone() for tensor in _trained(policy)]
    assign(first)
    try:
        yield
    finally:
        assign(present)


class Rank(WeightSender, CheckpointSaver):
    def __init__(
        self,
        spec: TrainerSpec,
        source: ModelSource,
        backend: ModelBackend,
        optimizer: Optimizer,
        tensors: NamedTensors,
        frozen: dict[str, LocalScorer],
        world: World | None,
    ) -> None:
        self.backend, self.optimizer, self.tensors, self.frozen = backend, optimizer, tensors, frozen
        self.scorer = LocalScorer(backend, spec.temperature, frozen=frozen)
        self.device = backend.device
        self.place = (world.rank, world.size) if world else (0, 1)
        self._spec = spec
        self._source = source
        self._world = world
        self._optimizer_state = Offload(keep=True)
        self._model = Offload(keep=True)
        self._gradients = Offload(keep=False)
        self._offload_optimizer()

    def facts(self) -> dict[str, Any]:
        """What was chosen for this machine and can change the rounding, and what an export must know of the model."""
        dtype = pick_dtype(self._spec.model.precision, self.device)
        return {
            "device": self.device.type,
            "precision": precision_of(dtype),
            "path": "fast" if self.backend.packs else "plain",
            "kernels": "triton" if use_triton(self.device, dtype) else "torch",
            "micro_batch_tokens": self.backend.budget.tokens,
            "never_loaded": len(never_loaded(self._source.reference, self.tensors.served()[0])),
            "decoder": decoder_path(self._source),
            "threads": torch.get_num_threads(),
            **({"matmul": matmul.choice()} if self.device.type == "cpu" else {}),
        }

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        """Around whatever touches the optimizer's state."""
        self._optimizer_state.restore()
        try:
            yield
        finally:
            self._offload_optimizer()

    def _offload_optimizer(self) -> None:
        if self._spec.train.offload is True:
            self._optimizer_state.release(self.optimizer.state())

    def score(
        self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY, role: str | None = None
    ) -> Scores[NDArray[Any]]:
        return (self.frozen[role] if role else self.scorer).score(turns, ask)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        """The host waits once, for the gradient's norm. By then the loss and the scores have arrived."""

        def attempt() -> tuple[LazyResult, Callable[[], Totals]]:
            reporting = ReportingLoss(loss)
            return self.backward(batch, reporting, scale), reporting.totals()

        lr = learning_rate(self._spec.optimizer, step, self._spec.steps)
        fp16 = self._spec.model.precision == "fp16"
        for scale in loss_scales(batch.columns["weight"], self.backend.most) if fp16 else [1.0]:
            with torch.enable_grad():
                result, reported = self.scorer.fitting(batch.turns, attempt, self.optimizer.zero_grad)
            with self.resident():
                norm = self.optimizer.step(lr, scale)
            if math.isfinite(norm):
                break
        value, scores = result()
        if self.place[0] % self._spec.train.span:  # The driver has the same from the first rank of its span.
            scores = Scores(scores.logprob[:0], scores.logprob[:0])
        return Update(value, norm, lr, scores, reported())

    def backward(self, batch: Batch, loss: Loss, loss_scale: float = 1.0) -> LazyResult:
        """Add the batch's gradient, times the scale, to the master weights' own."""
        self.optimizer.allocate_gradients()
        total = precise(torch.zeros((), device=self.device))

        def weighted(packed: PackedBatch, scores: Scores[Tensor]) -> Tensor:
            value = _weighted(loss, scores, batch, packed)
            total.add_(value.detach())
            return value * loss_scale

        with torch.enable_grad(), repeatable():
            scores = self.scorer.run(batch.turns, batch.ask, weighted)
        summed = Download(total)
        return lambda: (float(summed.arrays()[0]), scores())

    def export(self, folder: Path, adapter: bool = False) -> OSError | None:
        """The driver explains an error."""
        with self.resident():
            return self._export(folder, adapter)

    def _export(self, folder: Path, adapter: bool) -> OSError | None:
        specs, tensors = self.tensors.exact(adapter)

        def get(_: str) -> Tensor:
            return next(tensors)[1]

        try:
            if self.tensors.first and adapter:
                names = exported_names(specs, decoder_path(self._source))
                renamed = {names[name]: it for name, it in specs.items()}
                write_adapter(folder, in_dtype(renamed, "fp32"), get)
            elif self.tensors.first:
                specs, get_any = completed(self._source.reference, specs, get)
                write_weights(folder, in_dtype(specs, self._spec.export_dtype), get_any)
        except OSError as error:
            return error
        finally:
            for _ in tensors:  # Every rank takes part in every gather, even after a full disk.
                pass
        return None

    def shards(self) -> list[Shard]:
        return self.tensors.shards()

    def loaded(self) -> None:
        self.optimizer.loaded()

    def prepare(self) -> None:
        with self.resident():
            super().prepare()

    def stage(self) -> None:
        with self.resident():
            super().stage()

    def load(self, folder: Location, storage: bytes | None = None) -> str | None:
        with self.resident():
            return super().load(folder, storage)

    def release_gradients(self) -> None:
        """Until `wake`. With them goes all that torch's allocator has kept of the update."""
        self._gradients.release(self.optimizer.buffers())
        release_device_memory(self.device)

    def sleep(self) -> None:
        """Unless it offloads, there is room for its weights and its communicators to stay."""
        self.release_gradients()
        if self._spec.train.offload is True:
            self._model.release(self.backend.parameters())
            if self._world:
                self._world.sleep()

    def wake(self) -> None:
        if self._world:
            self._world.wake()
        self._model.restore()
        self._gradients.restore()
        self.optimizer.zero_grad()

    def specs(self, merged: bool = True) -> list[Spec]:
        model = [Spec(name, *spec) for name, spec in self.tensors.served()[0].items()]
        adapters = {} if merged else self.tensors.adapters()[0]
        return model + [Spec(name, shape, dtype, adapter=True) for name, (shape, dtype) in adapters.items()]

    def stream(self, merged: bool = True, base: bool = True) -> Iterator[tuple[str, Tensor]]:
        if base:
            yield from self.tensors.served(merged)[1]
        if not merged:
            yield from self.tensors.adapters()[1]

    def owned(self) -> list[tuple[str, WeightSlice]]:
        return [(it.name, WeightSlice(it.shape, it.offsets, it.tensor)) for it in self.tensors.owned()]


def _weighted(loss: Loss, scores: Scores[Tensor], batch: Batch, packed: PackedBatch) -> Tensor:
    if not packed.members:  # Padding, which a user's loss need not expect.
        return (scores.logprob if scores.value is None else scores.value).sum()
    device = scores.logprob.device
    columns = {name: upload(all[packed.places], device) for name, all in batch.columns.items()}
    values = loss(scores, columns)
    shape = getattr(values, "shape", None)
    if not isinstance(values, Tensor) or shape != scores.logprob.shape:
        raise InputError(f"A loss returns a value for each token, but this one gave {shape} for {len(packed.places)}.")
    return (values * columns["weight"]).sum()


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 1. The fall would reach `min_lr` just after the last step, so no step has a rate of 0."""
    warmup = math.ceil(round(config.warmup * steps, 6) if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.min_lr + (config.lr - config.min_lr) * left
