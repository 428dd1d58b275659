"""The trainer's tensors by their names on disk: read from a model's files, and gathered for engines and exports."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.checkpoint.export import WEIGHTS, Specs
from treadle.checkpoint.tensors import Shape, Shard
from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.trainer.backend import Stream
from treadle.trainer.megatron.backend import MegatronBackend
from treadle.trainer.megatron.gather import Gatherer
from treadle.trainer.megatron.layout import LocalParameter, parameter_shards
from treadle.trainer.megatron.optimizer import MegatronOptimizer


@torch.no_grad()
def fill(shards: Iterable[Shard], whole: Callable[[str, Shape], Tensor]) -> None:
    for shard in shards:
        shard.tensor.copy_(whole(shard.name.removeprefix(WEIGHTS), shard.shape)[shard.box])


class MegatronState:
    def __init__(
        self,
        backend: MegatronBackend,
        adapted: Sequence[LocalParameter],
        optimizer: MegatronOptimizer,
        adapters: LoraConfig | None,
        factors: Specs,
    ) -> None:
        """`factors` are the adapters' tensors."""
        self.first = dist.get_rank() == 0
        self._backend, self._optimizer, self._like = backend, optimizer, backend.held[0].parameter
        self._adapted, self._lora, self._factors = adapted, adapters, factors

    def shards(self) -> list[Shard]:
        """Without adapters, a checkpoint has the whole model, as on the torch back end."""
        tower = [] if self._lora else self._backend.tower_shards()
        return self._optimizer.shards() + [replace(it, name=WEIGHTS + it.name) for it in tower]

    @functools.cached_property
    def _served(self) -> Gatherer:
        """Made at the first sync, and kept: the shards stay views of the parameters."""
        return Gatherer(self._backend.shards() + parameter_shards(self._adapted), self._like.device)

    def served(self, merged: bool = True) -> tuple[Specs, Stream]:
        return self._model(lambda: self._served, self._like.dtype, self._factors if merged else {})

    def adapters(self) -> tuple[Specs, Stream]:
        return self._factors, _gathered(lambda: self._served, self._factors)

    def owned(self) -> list[Shard]:
        return [shard for shard in self._backend.shards() if shard.saved]

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        masters = [replace(it, name=it.name.removeprefix(WEIGHTS)) for it in self._optimizer.shards([WEIGHTS])]
        frozen = self._backend.shards() if self._lora else self._backend.tower_shards()
        gatherer = Gatherer(masters + frozen, self._like.device)
        if adapter:
            return self._factors, _gathered(lambda: gatherer, self._factors)
        return self._model(lambda: gatherer, self._like.dtype if self._lora else torch.float32, self._factors)

    def _model(self, gatherer: Callable[[], Gatherer], dtype: torch.dtype, merged: Specs) -> tuple[Specs, Stream]:
        parts = [(name, part) for name, it in self._backend.tensors.items() for part in it.parts]
        specs = {part.name: (part.geometry[0], dtype) for _, part in parts}

        def stream() -> Stream:
            factors = dict(_gathered(gatherer, merged))
            for (name, part), (_, whole) in zip(parts, _gathered(gatherer, specs), strict=True):
                down, up = lora.factor_names(name)
                if self._lora and down in factors:
                    whole = lora.merged(self._backend.skeleton, name, whole, factors[down], factors[up], self._lora)
                yield part.name, whole

        return specs, stream()


def _gathered(gatherer: Callable[[], Gatherer], specs: Specs) -> Stream:
    """No rank waits for another until the first tensor is asked for."""
    yield from gatherer().stream((name, *spec) for name, spec in specs.items())
