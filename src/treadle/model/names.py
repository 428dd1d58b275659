"""Where each tensor of the checkpoint lies in the model. In memory, experts are fused and some names differ."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # Shape, strides and offset.


@dataclass(frozen=True)
class Part:
    name: str  # In the checkpoint.
    geometry: Geometry

    def of(self, parameter: Tensor) -> Tensor:
        """A view, so writing to it writes to the parameter."""
        shape, strides, offset = self.geometry
        assert parameter.is_contiguous()
        return parameter.as_strided(shape, strides, int(parameter.storage_offset()) + offset)


def checkpoint_parts(model: Any) -> dict[str, list[Part]]:
    """For each parameter, tied ones once. One that its checkpoint tensors are no views of keeps its own name."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    geometries: dict[tuple[str, torch.Size], list[Geometry]] = {}  # Worked out for one layer, and used for all.
    parts = {}
    for name, shape in shapes.items():
        converted = _convert(model, name, whole := torch.empty(shape, device="meta"))
        if [id(tensor) for tensor in converted.values()] == [id(whole)]:
            found = [_whole(shape)]
        else:
            if (kind := (re.sub(r"\d+", "", name), shape)) not in geometries:
                geometries[kind] = _geometries(model, name, shape)
            found = geometries[kind]
        parts[name] = [Part(*pair) for pair in zip(converted, found, strict=False)]
    uses = Counter(part.name for group in parts.values() for part in group)
    return {
        name: group if group and all(uses[part.name] == 1 for part in group) else [Part(name, _whole(shapes[name]))]
        for name, group in parts.items()
    }


def _convert(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    try:
        return revert_weight_conversion(model, {name: tensor})
    except Exception:  # A conversion that joins several parameters cannot run on one.
        return {}


def _whole(shape: torch.Size) -> Geometry:
    return tuple(shape), torch.empty(shape, device="meta").stride(), 0


def _geometries(model: Any, name: str, shape: torch.Size) -> list[Geometry]:
    """Convert a tensor that holds its own indices, and read from each result where it came from."""
    indices = torch.arange(shape.numel(), dtype=torch.int32 if shape.numel() < 2**31 else torch.int64)
    found, covered = [], 0
    for part in _convert(model, name, indices.view(shape)).values():
        first = int(part.flatten()[0])
        strides = tuple(int(part.select(d, min(1, size - 1)).flatten()[0]) - first for d, size in enumerate(part.shape))
        reach = first + sum(stride * (size - 1) for stride, size in zip(strides, part.shape, strict=True))
        if min(strides) < 0 or reach >= len(indices) or not indices.as_strided(part.shape, strides, first).equal(part):
            return []
        found.append((tuple(part.shape), strides, first))
        covered += part.numel()
    return found if covered == len(indices) else []
