"""What a replica keeps in host memory, so that a sync of adapters or of changes is enough to make its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.model.names import checkpoint_parts, stored_tensors, within_box
from treadle.weight_sync.buckets import Spec, WeightSlice


class HostWeights:
    def __init__(self, model: Any, specs: Sequence[Spec], adapters: LoraConfig | None, device: torch.device) -> None:
        """Of the `model`, it uses only the names and shapes."""
        self._model, self._adapters, self._device = model, adapters, device
        self._specs = {spec.name: spec for spec in specs}
        self._shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
        parts = checkpoint_parts(model).items()
        self._parts = {name: group for name, group in parts if lora.factor_names(name)[0] in self._specs}
        self.adapted = {part.name: (name, part) for name, group in self._parts.items() for part in group}
        factors = (self._specs[factor] for name in self._parts for factor in lora.factor_names(name))
        self.targets = {it.name: WeightSlice.whole(torch.empty(it.shape, dtype=it.dtype)) for it in factors}
        self._merged: dict[str, Tensor] = {}  # The last, since its parts are asked for one after another.

    def keep(self, slices: Mapping[str, WeightSlice]) -> None:
        """Makes `targets` of the same boxes."""
        for name, box in slices.items():
            copy = None if box.view is None else torch.empty(box.view.shape, dtype=self._specs[name].dtype)
            self.targets[name] = replace(box, view=copy)

    @torch.no_grad()
    def copy_to(self, slices: Mapping[str, WeightSlice]) -> None:
        """With any adapter merged in, as the trainer would have done it."""
        for name, box in slices.items():
            if box.view is not None and name in self.adapted:
                weight, part = self.adapted[name]
                box.view.copy_(within_box(part.of(self._merge(weight)), box.offsets, box.view.shape))
            elif box.view is not None:
                box.view.copy_(self._kept(name))

    def forget_merged(self) -> None:
        self._merged = {}

    def _kept(self, name: str) -> Tensor:
        view = self.targets[name].view
        assert view is not None
        return view

    def _merge(self, weight: str) -> Tensor:
        """The whole weight. Outside the boxes that are kept, it is of no use."""
        assert self._adapters is not None
        if weight not in self._merged:
            self.forget_merged()
            base = torch.zeros(self._shapes[weight], device=self._device)
            for part in self._parts[weight]:
                if (box := self.targets[part.name]).view is not None:
                    within_box(part.of(base), box.offsets, box.view.shape).copy_(box.view.to(self._device))
            down, up = (self._kept(factor).to(self._device) for factor in lora.factor_names(weight))
            self._merged[weight] = lora.merged(self._model, weight, base, down, up, self._adapters).contiguous()
        return self._merged[weight]
