"""transformers' own vision tower, frozen, beside Megatron's text model.

Each rank that needs it holds all of it, and encodes the images among its own tokens.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers.initialization import no_init_weights

from treadle.accelerator.transfers import upload
from treadle.checkpoint.tensors import Shard
from treadle.compat.transformers import vision_tower
from treadle.images import ImageLayout
from treadle.model.loading import ModelSource
from treadle.model.names import stored_tensors
from treadle.model.vision import Vision
from treadle.trainer.megatron.layers import ImageFeatures
from treadle.trainer.megatron.layout import StockTensor


def needs_tower(source: ModelSource, first_layer: int) -> bool:
    """Whether a pipeline stage takes in features: with the embeddings or, in Qwen3-VL, after the first few layers."""
    if not source.whole:
        return False
    return first_layer == 0 or first_layer < len(getattr(source.whole.vision_config, "deepstack_visual_indexes", ()))


class Tower:
    def __init__(
        self, source: ModelSource, tensors: Mapping[str, StockTensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Its weights are uninitialised."""
        with no_init_weights():
            model = source.auto_class.from_config(_without_text(source.whole), dtype=dtype)
        model.to(device).eval().requires_grad_(False)
        own = {id(it) for module in vision_tower(model) for it in module.state_dict(keep_vars=True).values()}
        self._held = [(tensors[name], it) for name, it in stored_tensors(model).items() if id(it) in own]
        self._dtype, self._device = dtype, device
        self.vision = Vision(model)

    def parameters(self) -> list[Tensor]:
        return [tensor for _, tensor in self._held]

    def shards(self) -> list[Shard]:
        return [
            Shard(part.name, part.geometry[0], (0,) * len(part.geometry[0]), part.of(tensor), dist.get_rank() == 0)
            for whole, tensor in self._held
            for part in whole.parts
        ]

    def features(self, layout: ImageLayout) -> ImageFeatures | None:
        if not layout.images:
            return None
        levels = self.vision.features(layout).to(self._dtype)
        return ImageFeatures(upload(np.flatnonzero(layout.ids), self._device), levels[:, :, None])


def _without_text(whole: Any) -> Any:
    """The config with a text model that has next to no weights."""
    whole = copy.deepcopy(whole)
    text = whole.get_text_config(decoder=True)
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    return whole
