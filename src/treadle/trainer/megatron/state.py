"""The trainer's tensors by their names on disk: read from a model's files, and gathered for engines and exports."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from treadle.checkpoint.export import WEIGHTS, Specs
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import LoraConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.original import file_of, tensor_files
from treadle.trainer.backend import Stream
from treadle.trainer.megatron.backend import MegatronBackend
from treadle.trainer.megatron.layout import LocalParameter, parameter_shards
from treadle.trainer.megatron.optimizer import MegatronOptimizer


@torch.no_grad()
def fill(shards: Iterable[Shard], whole: Callable[[Shard], Any]) -> None:
    """`whole` gives something that can be sliced as the tensor would be."""
    for shard in shards:
        shard.tensor.copy_(whole(shard)[shard.box])


@contextlib.contextmanager
def reading(model: str) -> Iterator[Callable[[Shard], Any]]:
    """Gives a reader of a model's safetensors files, from which a rank loads only its own slices."""
    places = tensor_files(model)
    files: dict[str, Any] = {}

    def whole(shard: Shard) -> Any:
        name = shard.name.removeprefix(WEIGHTS)
        try:
            if (file := places.get(name, "model.safetensors")) not in files:
                files[file] = stack.enter_context(safe_open(file_of(model, file), "pt"))
            found = files[file].get_slice(name)
            if tuple(found.get_shape()) != shard.shape:
                raise ValueError(f"It is {found.get_shape()}, and the config says {shard.shape}.")
        except Exception as error:  # The hub and safetensors each have their own kinds.
            raise InputError(f"model: {name} cannot be read from the safetensors files of {model}. {error}") from None
        return found

    with contextlib.ExitStack() as stack:
        yield whole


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

    def served(self) -> tuple[Specs, Stream]:
        return self._model(self._backend.shards(), self._like.dtype, parameter_shards(self._adapted))

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        masters = [replace(it, name=it.name.removeprefix(WEIGHTS)) for it in self._optimizer.shards([WEIGHTS])]
        if adapter:
            gather = self._gatherer(masters)
            return self._factors, ((name, gather(name, *spec)) for name, spec in self._factors.items())
        if self._lora:
            return self._model(self._backend.shards(), self._like.dtype, masters)
        return self._model(masters + self._backend.tower_shards(), torch.float32, [])

    def _model(self, shards: Sequence[Shard], dtype: torch.dtype, factors: Sequence[Shard]) -> tuple[Specs, Stream]:
        gather = self._gatherer([*shards, *factors])
        parts = [(name, part) for name, it in self._backend.tensors.items() for part in it.parts]

        def stream() -> Stream:
            for name, part in parts:
                whole = gather(part.name, part.geometry[0], dtype)
                names = lora.factor_names(name)
                if self._lora and names[0] in self._factors:
                    down, up = (gather(factor, *self._factors[factor]) for factor in names)
                    whole = lora.merged(self._backend.skeleton, name, whole, down, up, self._lora)
                yield part.name, whole

        return {part.name: (part.geometry[0], dtype) for _, part in parts}, stream()

    def _gatherer(self, shards: Iterable[Shard]) -> Callable[[str, tuple[int, ...], torch.dtype], Tensor]:
        ours: defaultdict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            ours[shard.name] += [shard] * shard.saved

        def gather(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            whole = torch.zeros(shape, dtype=dtype, device=self._like.device)
            for shard in ours[name]:
                whole[shard.box] = shard.tensor
            dist.all_reduce(whole.view(torch.uint8))  # One rank has each byte, so the sum is bit-identical.
            return whole

        return gather
