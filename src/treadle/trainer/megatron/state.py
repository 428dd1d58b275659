"""The Megatron back end's tensors, as `backend.NamedTensors`, and how they are loaded from a Hugging Face folder."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from treadle.checkpoint.export import WEIGHTS, Specs
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import LoraConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.names import checkpoint_parts
from treadle.trainer.backend import Stream
from treadle.trainer.megatron.layout import LocalParameter
from treadle.trainer.megatron.optimizer import MegatronOptimizer


def parameter_shards(held: Iterable[LocalParameter]) -> list[Shard]:
    """The parameters as shards. Those of the first data-parallel rank count as saved."""
    dense = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    expert = parallel_state.get_expert_data_parallel_rank()
    return [
        it
        for one in held
        for it in one.shards(one.parameter.detach().view(-1), saved=not (expert if one.expert else dense))
    ]


@torch.no_grad()
def fill(shards: Iterable[Shard], whole: Callable[[Shard], Any]) -> None:
    """`whole` gives something that can be sliced as the tensor would be."""
    for shard in shards:
        shard.tensor.copy_(whole(shard)[shard.box])


@contextlib.contextmanager
def reading(model: str) -> Iterator[Callable[[Shard], Any]]:
    """Gives a reader of a model's safetensors files, from which a rank loads only its own slices."""
    index = cached_file(model, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    places = json.loads(Path(index).read_bytes())["weight_map"] if index else {}
    files: dict[str, Any] = {}

    def whole(shard: Shard) -> Any:
        name = shard.name.removeprefix(WEIGHTS)
        try:
            if (file := places.get(name, "model.safetensors")) not in files:
                files[file] = stack.enter_context(safe_open(cached_file(model, file), "pt"))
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
        skeleton: Any,
        base: Sequence[LocalParameter],
        adapted: Sequence[LocalParameter],
        optimizer: MegatronOptimizer,
        adapters: LoraConfig | None,
        factors: Specs,
    ) -> None:
        """`skeleton` is transformers' model on the meta device, and `factors` are the adapters' tensors."""
        self.first = dist.get_rank() == 0
        self._skeleton, self._lora, self._factors = skeleton, adapters, factors
        self._shapes = {part.name: part.geometry[0] for parts in checkpoint_parts(skeleton).values() for part in parts}
        self._parameters, self._optimizer, self._like = base, optimizer, base[0].parameter
        self._adapted = adapted

    def shards(self) -> list[Shard]:
        return self._optimizer.shards()

    def served(self) -> tuple[Specs, Stream]:
        return self._model(parameter_shards(self._parameters), self._like.dtype, parameter_shards(self._adapted))

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        masters = [replace(it, name=it.name.removeprefix(WEIGHTS)) for it in self._optimizer.shards([WEIGHTS])]
        if adapter:
            gather = self._gatherer(masters)
            return self._factors, ((name, gather(name, *spec)) for name, spec in self._factors.items())
        if self._lora:
            return self._model(parameter_shards(self._parameters), self._like.dtype, masters)
        return self._model(masters, torch.float32, [])

    def _model(self, shards: Sequence[Shard], dtype: torch.dtype, factors: Sequence[Shard]) -> tuple[Specs, Stream]:
        gather = self._gatherer([*shards, *factors])

        def stream() -> Stream:
            for name, shape in self._shapes.items():
                whole = gather(name, shape, dtype)
                names = lora.factor_names(name)
                if self._lora and names[0] in self._factors:
                    down, up = (gather(factor, *self._factors[factor]) for factor in names)
                    whole = lora.merged(self._skeleton, name, whole, down, up, self._lora)
                yield name, whole

        return {name: (shape, dtype) for name, shape in self._shapes.items()}, stream()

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
