"""The learner's tensors under the names that they have on disk, so that neither layout nor back end shows in them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.export import WEIGHTS, write_adapter, write_weights
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import LoraConfig
from treadle.devices.offload import local
from treadle.model import lora
from treadle.model.names import Part, checkpoint_parts, stored_tensors
from treadle.trainer.torch.optimizer import MOMENTS, Optimizer
from treadle.trainer.torch.sharding import Ranks


class NamedState:
    def __init__(self, model: Any, optimizer: Optimizer, ranks: Ranks, adapters: LoraConfig | None) -> None:
        self._model = model
        self._optimizer = optimizer
        self._ranks = ranks
        self._lora = adapters
        self._adapters = lora.adapter_tensors(model)
        self.parts = checkpoint_parts(model) | {name: [Part.whole(name, it)] for name, it in self._adapters.items()}

    def shards(self) -> list[Shard]:
        groups = {f"{kind}/": self._optimizer.moments(kind) for kind in MOMENTS}
        shards = [Shard("updates", (), (), self._optimizer.updates)]
        for prefix, tensors in {WEIGHTS: self._adapters or self._weights(), **groups}.items():
            for name, tensor in tensors.items():
                rows, first = local(tensor), self._ranks.first_row(tensor)
                for part in self.parts[name]:
                    if held := part.among(rows, first):
                        shards.append(Shard(prefix + part.name, part.geometry[0], *held))
        return shards

    def stream(self, tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Each whole and with its adapter merged in. Those that are sharded travel in `dtype`."""
        for name, tensor in tensors.items():
            whole = self._ranks.gather(tensor, dtype or tensor.dtype)
            if self._lora and (factors := lora.factor_names(name))[0] in self._adapters:
                down, up = (self._ranks.gather(self._adapters[factor], torch.float32) for factor in factors)
                whole = lora.merged(self._model, name, whole, down, up, self._lora)
            whole = whole.contiguous()
            yield from ((part.name, part.of(whole)) for part in self.parts[name])

    def export(self, folder: Path, adapter: bool) -> None:
        """In fp32, because the updates of a short run are smaller than bf16 can show."""
        weights = self._adapters if adapter else self._weights()
        specs = {p.name: (p.geometry[0], _exact(tensor)) for name, tensor in weights.items() for p in self.parts[name]}
        tensors = self.stream(weights)
        try:
            if self._ranks.first:
                (write_adapter if adapter else write_weights)(folder, specs, lambda _: next(tensors)[1])
        finally:
            for _ in tensors:  # Every rank takes part in every gather, even after a full disk.
                pass

    def _weights(self) -> dict[str, Tensor]:
        return stored_tensors(self._model) | ({} if self._adapters else self._optimizer.masters)


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype
