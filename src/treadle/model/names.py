"""Where each tensor of the checkpoint lies in the model. In memory, experts are fused and some names differ."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from treadle.model.lora import is_adapter, stored_name

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # Shape, strides and offset.


@dataclass(frozen=True)
class Part:
    name: str  # In the checkpoint.
    geometry: Geometry

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Part":
        return cls(name, _whole(tensor.shape))

    def of(self, parameter: Tensor) -> Tensor:
        """A view, so writing to it writes to the parameter."""
        shape, strides, offset = self.geometry
        assert parameter.is_contiguous()
        return parameter.as_strided(shape, strides, int(parameter.storage_offset()) + offset)

    def among(self, rows: Tensor, first: int) -> tuple[tuple[int, ...], Tensor] | None:
        """Given a parameter's rows from `first` on: where its share of them starts in this part, and a view."""
        (shape, strides, offset), width = self.geometry, math.prod(rows.shape[1:])
        row, count = offset // width, len(rows) if rows.ndim else 1
        sizes, offsets, offset = list(shape), [0] * len(shape), offset - first * width
        if across := _across_rows(self.geometry, width):
            along, step = across[0], strides[across[0]] // width
            start, stop = (min(max(-((row - end) // step), 0), shape[along]) for end in (first, first + count))
            sizes[along], offsets[along], offset = stop - start, start, offset + start * strides[along]
        if 0 in sizes or not (across or first <= row < first + count):
            return None
        return tuple(offsets), Part(self.name, (tuple(sizes), strides, offset)).of(rows)


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """The parameters, tied ones once, and the buffers that a checkpoint holds, as they are named without adapters."""
    stored = model.state_dict(keep_vars=True)
    parameters = {stored_name(name): it for name, it in model.named_parameters() if not is_adapter(name)}
    return parameters | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def checkpoint_parts(model: Any) -> dict[str, list[Part]]:
    """For each stored tensor. One that its checkpoint tensors are no simple views of keeps its own name."""
    shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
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
    return found if covered == len(indices) and all(_divisible(it, shape[1:].numel()) for it in found) else []


def _across_rows(geometry: Geometry, width: int) -> list[int]:
    """A part's dimensions that lead from one of the parameter's rows to another."""
    return [d for d, (size, stride) in enumerate(zip(*geometry[:2], strict=True)) if size > 1 and stride >= width]


def _divisible(geometry: Geometry, width: int) -> bool:
    """Whether any run of the parameter's rows holds a box of the part, so that a rank can save its own."""
    (shape, strides, offset), across = geometry, _across_rows(geometry, width)
    reach = offset % width + sum((shape[d] - 1) * strides[d] for d in range(len(shape)) if d not in across)
    return reach < width and len(across) <= 1 and all(strides[d] % width == 0 for d in across)
