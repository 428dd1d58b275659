"""Loading a model that is split across ranks. Each reads only its own slices of the safetensors files."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.accelerator.matmul import use_fastest
from treadle.accelerator.transfers import local
from treadle.compat.torch import corner
from treadle.compat.transformers import computed_buffers, keep_in_fp32
from treadle.errors import InputError, summary
from treadle.model.loading import Adapt, ModelSource, load_model, load_policy, named_skeleton, stored_score
from treadle.model.lora import stored_name
from treadle.model.names import checkpoint_parts, within_box
from treadle.model.original import tensor_files, tensor_reader
from treadle.model.policy import Policy, probe
from treadle.model.quantize import codecs
from treadle.model.score_head import SCORE

log = logging.getLogger(__name__)


def mapped_reader(model: str) -> Callable[[str, Sequence[int]], Tensor]:
    """Gives a tensor by its name and shape. It is memory-mapped, so only the slices that are used are read."""
    read = tensor_reader(model)

    def checked(name: str, shape: Sequence[int]) -> Tensor:
        try:
            tensor = read(name)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The hub and safetensors each have their own kinds.
            problem = summary(error)
        else:
            if tensor.shape == tuple(shape):
                return tensor
            problem = f"It is {tuple(tensor.shape)}, and the config says {tuple(shape)}."
        raise InputError(f"model: {name} cannot be read from the safetensors files of {model}. {problem}")

    return checked


class ShardLoader:
    """Fills a model that was made empty and then split."""

    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        source.check_loadable()
        plain, files = named_skeleton(source, dtype), tensor_files(source.reference)
        self._source, self._dtype = source, dtype
        self._read = mapped_reader(source.reference)
        self._values = computed_buffers(plain)
        self._parts = checkpoint_parts(plain)
        if source.scalar:
            score = stored_score(source)
            self._values[SCORE] = torch.zeros(plain.score.weight.shape) if score is None else score
            del self._parts[SCORE]
        # A checkpoint of the bare decoder, as GPT-2's is, lacks the start of each name.
        self._names = {f"{plain.base_model_prefix}.{name}": name for name in files} | {name: name for name in files}
        parts = (part for group in self._parts.values() for part in group)
        self.unreadable = next((part.name for part in parts if not part.stored or part.name not in self._names), None)

    @torch.no_grad()
    def fill(self, model: Any, given: Mapping[str, Tensor]) -> None:
        """The tensors that are `given`, by their stored names, are not read."""
        values, encoded = {**self._values, **given}, codecs(model)
        for own_name, target in [*model.named_parameters(), *model.named_buffers()]:
            name = stored_name(own_name)
            if name in values:
                _take_shard(target, values[name])
            elif codec := encoded.get(name):
                whole = torch.empty(codec.shape, dtype=codec.dtype)
                self._read_shard(name, whole)
                _take_shard(target, codec.encode(whole))
            else:
                self._read_shard(name, target)

    def _read_shard(self, name: str, target: Tensor) -> None:
        ours, start = local(target), corner(target)
        for part in self._parts[name]:
            if box := part.within(ours, start, target.shape):
                offsets, view = box
                view.copy_(within_box(self._read(self._names[part.name], part.geometry[0]), offsets, view.shape))

    @torch.no_grad()
    def fill_from_first_rank(self, model: Any, adapt: Callable[[Any], object]) -> None:
        """For a checkpoint that only transformers can read. Rank 0 loads all of it into host memory."""
        values = {}
        if dist.get_rank() == 0:
            log.warning(
                f"Rank 0 loads all of {self._source.name} into host memory, because no safetensors file has "
                f"{self.unreadable} in a form that can be sliced. Its save_pretrained copy may have."
            )
            adapt(loaded := load_model(self._source, self._dtype))
            values = dict([*loaded.named_parameters(), *loaded.named_buffers()])
        for name, target in [*model.named_parameters(), *model.named_buffers()]:
            whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            if values:
                whole.copy_(values[name])
            dist.broadcast(whole, 0)
            _take_shard(target, whole)


def _take_shard(target: Tensor, whole: Tensor) -> None:
    local(target).copy_(within_box(whole, corner(target), local(target).shape))


def load_split_policy(source: ModelSource, dtype: torch.dtype, device: torch.device, split: Adapt) -> Policy:
    """`load_policy`, for a model that tensor parallelism will `split`."""
    loader = ShardLoader(source, dtype)
    if loader.unreadable:
        return load_policy(source, dtype, device, split)
    model = named_skeleton(source, dtype)
    keep_in_fp32(model, dtype)
    split(model)
    model.to_empty(device=device).tie_weights()
    loader.fill(model, {})
    use_fastest(model)
    return Policy(model, probe(model, dtype), dtype)
