"""The PyTorch back end's tensors, as `backend.NamedTensors`."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.checkpoint.export import MOMENTS, WEIGHTS, Specs
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.model.names import Part, boxes, checkpoint_parts, stored_tensors
from treadle.model.policy import Policy
from treadle.trainer.backend import Stream
from treadle.trainer.torch.optimizer import TorchOptimizer
from treadle.trainer.torch.sharding import Ranks


class TorchState:
    def __init__(self, policy: Policy, optimizer: TorchOptimizer, ranks: Ranks, adapters: LoraConfig | None) -> None:
        self.first = ranks.first
        self._policy = policy
        self._optimizer = optimizer
        self._lora = adapters
        self._own = stored_tensors(policy.model)
        self._adapters = lora.adapter_tensors(policy.model)
        self._masters = self._own | ({} if adapters else optimizer.masters)
        self._parts = checkpoint_parts(policy.model) | {
            name: [Part.whole(name, it)] for name, it in self._adapters.items()
        }

    def shards(self) -> list[Shard]:
        groups = {WEIGHTS: self._adapters or self._masters, **{f"{it}/": self._optimizer.moments(it) for it in MOMENTS}}
        shards = [Shard("updates", (), (), self._optimizer.updates)]
        for prefix, tensors in groups.items():
            shards += [Shard(prefix + part.name, part.geometry[0], *box) for part, box in boxes(tensors, self._parts)]
        return shards

    def served(self) -> tuple[Specs, Stream]:
        # A sharded parameter is the fp32 master, and is cast each time it is gathered.
        return self._whole(self._own, self._policy.dtype)

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        return self._whole(self._adapters if adapter else self._masters, None)

    def _whole(self, tensors: Mapping[str, Tensor], wire_dtype: torch.dtype | None) -> tuple[Specs, Stream]:
        dtypes = {
            name: wire_dtype if wire_dtype and isinstance(it, DTensor) else it.dtype for name, it in tensors.items()
        }

        def stream() -> Stream:
            for name, tensor in tensors.items():
                whole = _gathered(tensor, dtypes[name])
                factors = lora.factor_names(name)
                if self._lora and factors[0] in self._adapters:
                    down, up = (_gathered(self._adapters[factor], torch.float32) for factor in factors)
                    whole = lora.merged(self._policy.model, name, whole, down, up, self._lora)
                whole = whole.contiguous()
                yield from ((part.name, part.of(whole)) for part in self._parts[name])

        return {part.name: (part.geometry[0], dtypes[name]) for name in tensors for part in self._parts[name]}, stream()


def _gathered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
