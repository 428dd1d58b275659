"""A vision-language model's tower: it encodes each image of a forward pass once, for the text model to read.

The stock model finds images by their placeholder's id, which a policy can also sample. So it is given no images, and
their features are put in on the way into its text model.
Shapes: T tokens, V of them images', W the text model's width.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.accelerator.repeatable import Gather
from treadle.accelerator.transfers import upload
from treadle.compat.transformers import vision_tower
from treadle.images import Image, ImageLayout, open_image


def freeze_tower(model: Any) -> None:
    for module in vision_tower(model):
        module.requires_grad_(False)


class Vision:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._tower = nn.ModuleList(vision_tower(model))
        self._inputs = set(inspect.signature(model.base_model.get_image_features).parameters)
        self._previous: dict[int, Tensor] | None = None

    @contextlib.contextmanager
    def showing(self, layout: ImageLayout | None) -> Iterator[None]:
        """Around a forward pass over one row. The tower runs inside it, which is when FSDP has gathered it."""

        def merge(_: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if layout:
                inputs |= self._merged(inputs["inputs_embeds"], layout)
            return args, inputs | {"inputs_embeds": self.touched(inputs["inputs_embeds"])}

        with self._model.get_decoder().register_forward_pre_hook(merge, with_kwargs=True):
            yield

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """While the weights stay as they are: a group that spans several passes has its images encoded once."""
        self._previous = {}
        try:
            yield
        finally:
            self._previous = None

    def features(self, layout: ImageLayout) -> Tensor:
        """[levels, V, W] The first level stands for the embeddings, and any others are added after the first layers."""
        known = self._previous or {}
        encoded = {key: known[key] if key in known else self._encode(it) for key, it in layout.images.items()}
        if self._previous is not None:
            self._previous = {key: it for key, it in encoded.items() if not it.requires_grad}
        starts = dict(zip(encoded, np.cumsum([0, *map(len, encoded.values())]), strict=False))
        seen = layout.ids != 0
        rows = layout.rows[seen] + [starts[key] for key in layout.ids[seen].tolist()]
        features = torch.cat(list(encoded.values()))
        return Gather(rows, features.device)(features).transpose(0, 1)

    def touched(self, embeddings: Tensor) -> Tensor:
        """Gives all of a tower that trains a gradient in every pass, since all ranks must reduce the same tensors."""
        trained = [it for it in self._tower.parameters() if it.requires_grad] if torch.is_grad_enabled() else []
        if not trained:
            return embeddings
        return embeddings + 0 * torch.stack([it.flatten()[0].to(embeddings.dtype) for it in trained]).sum()

    def _merged(self, embeddings: Tensor, layout: ImageLayout) -> dict[str, Any]:
        """The text model's arguments that images change."""
        device = embeddings.device
        positions = layout.rope[:, None] if (layout.rope != layout.rope[0]).any() else layout.rope[:1]
        inputs: dict[str, Any] = {"position_ids": upload(np.ascontiguousarray(positions), device)}
        if layout.images:
            first, *deeper = self.features(layout).to(embeddings.dtype)
            inputs["inputs_embeds"] = embeddings.index_copy(1, upload(np.flatnonzero(layout.ids), device), first[None])
            if deeper:
                inputs |= {"visual_pos_masks": upload(layout.ids[None] != 0, device), "deepstack_visual_embeds": deeper}
        return inputs

    def _encode(self, image: Image) -> Tensor:
        """[tokens, levels, W] An image is encoded alone, so that what else is in the batch changes no rounding."""
        pixels = image.processor(open_image(image.data), return_tensors="pt")
        device = next(self._tower.parameters()).device
        inputs = {name: upload(values, device) for name, values in pixels.items() if name in self._inputs}
        output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([level[0] for level in levels], dim=1)
