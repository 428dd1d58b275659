"""The learner's tensors under the names that they have on disk, so that neither layout nor back end shows in them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.export import WEIGHTS, write_weights
from treadle.checkpoint.tensors import Shard
from treadle.devices.offload import local
from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.trainer.torch.optimizer import MOMENTS, Optimizer
from treadle.trainer.torch.sharding import Ranks


class NamedState:
    def __init__(self, model: Any, optimizer: Optimizer, ranks: Ranks) -> None:
        self._model = model
        self._optimizer = optimizer
        self._ranks = ranks
        self.parts = checkpoint_parts(model)

    def shards(self) -> list[Shard]:
        groups = {WEIGHTS: self._weights(), **{f"{kind}/": self._optimizer.moments(kind) for kind in MOMENTS}}
        shards = [Shard("updates", (), (), self._optimizer.updates)]
        for prefix, tensors in groups.items():
            for name, tensor in tensors.items():
                rows, first = local(tensor), self._ranks.first_row(tensor)
                for part in self.parts[name]:
                    if held := part.among(rows, first):
                        shards.append(Shard(prefix + part.name, part.geometry[0], *held))
        return shards

    def export(self, folder: Path) -> None:
        """In fp32, because the updates of a short run are smaller than bf16 can show."""
        weights = self._weights()
        specs = {p.name: (p.geometry[0], _exact(tensor)) for name, tensor in weights.items() for p in self.parts[name]}

        def gathered() -> Iterator[Tensor]:
            for name, tensor in weights.items():
                whole = self._ranks.gather(tensor, tensor.dtype).contiguous()
                yield from (part.of(whole) for part in self.parts[name])

        tensors = gathered()
        try:
            if self._ranks.first:
                write_weights(folder, specs, lambda _: next(tensors))
        finally:
            for _ in tensors:  # Every rank takes part in every gather, even after a full disk.
                pass

    def _weights(self) -> dict[str, Tensor]:
        return stored_tensors(self._model) | self._optimizer.masters


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype
