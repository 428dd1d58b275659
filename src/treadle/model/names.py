"""Where each tensor of the checkpoint lies in the model. In memory, experts are fused and some names differ."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from treadle.accelerator.transfers import local
from treadle.compat.torch import corner
from treadle.model.lora import is_adapter, stored_name

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # Shape, strides and offset.
Box = tuple[tuple[int, ...], Tensor]  # Where it starts, and a view of it.


@dataclass(frozen=True)
class Part:
    name: str  # In the checkpoint.
    geometry: Geometry
    stored: bool = True  # False if the checkpoint has it only in a form that transformers must convert.

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Part":
        return cls(name, _whole(tensor.shape))

    def of(self, parameter: Tensor) -> Tensor:
        """This part of the parameter, as a view, so writing to it writes to the parameter."""
        shape, strides, offset = self.geometry
        assert parameter.is_contiguous()
        return parameter.as_strided(shape, strides, int(parameter.storage_offset()) + offset)

    def within(self, box: Tensor, start: Sequence[int], whole: Sequence[int]) -> Box | None:
        """Given the box of a parameter of shape `whole` that begins at `start`: its share of this part, if any."""
        shape, _, offset = self.geometry
        axes = _axes(self.geometry, whole)
        origin = np.unravel_index(offset, whole)
        assert axes is not None
        sizes, offsets, strides, at = list(shape), [0] * len(shape), [1] * len(shape), 0
        for axis, (low, length) in enumerate(zip(start, box.shape, strict=True)):
            dim, step = axes.get(axis, (None, 1))
            count = 1 if dim is None else shape[dim]
            lead = int(origin[axis]) - low
            first, end = (min(max(-((lead - edge) // step), 0), count) for edge in (0, length))
            if first == end:
                return None
            at += (lead + first * step) * box.stride(axis)
            if dim is not None:
                sizes[dim], offsets[dim], strides[dim] = end - first, first, step * box.stride(axis)
        return tuple(offsets), box.as_strided(sizes, strides, int(box.storage_offset()) + at)


def within_box(whole: Tensor, start: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(start, sizes, strict=True))]


def boxes(tensors: Mapping[str, Tensor], parts: Mapping[str, Sequence[Part]]) -> Iterator[tuple[Part, Box]]:
    """What this rank holds of each part of tensors that may be sharded."""
    for name, tensor in tensors.items():
        ours, start = local(tensor), corner(tensor)
        yield from ((part, box) for part in parts[name] if (box := part.within(ours, start, tensor.shape)))


def is_divided(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(it.is_replicate() for it in tensor.placements)


def is_first_copy(tensor: Tensor) -> bool:
    """Whether this is the lowest of the ranks that hold its shard."""
    if not isinstance(tensor, DTensor):
        return not dist.is_initialized() or dist.get_rank() == 0
    mesh = tensor.device_mesh
    copies = (mesh.get_local_rank(axis) for axis, it in enumerate(tensor.placements) if it.is_replicate())
    return 0 in mesh.mesh and not any(copies)


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """The parameters, tied ones once, and the buffers that a checkpoint holds, as they are named without adapters."""
    stored = model.state_dict(keep_vars=True)
    parameters = {stored_name(name): it for name, it in model.named_parameters() if not is_adapter(name)}
    return parameters | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def checkpoint_parts(model: Any) -> dict[str, list[Part]]:
    """The checkpoint's tensors within each stored tensor. One that they are no simple views of keeps its own name."""
    shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
    geometries: dict[tuple[str, torch.Size], list[Geometry]] = {}  # Worked out for one layer, and used for all.
    parts = {}
    for name, shape in shapes.items():
        whole = torch.empty(shape, device="meta")
        converted = _convert(model, name, whole)
        if [id(tensor) for tensor in converted.values()] == [id(whole)]:
            found = [_whole(shape)]
        else:
            if (kind := (re.sub(r"\d+", "", name), shape)) not in geometries:
                geometries[kind] = _geometries(model, name, shape)
            found = geometries[kind]
        parts[name] = [Part(*pair) for pair in zip(converted, found, strict=False)]
    uses = Counter(part.name for group in parts.values() for part in group)
    return {
        name: group
        if group and all(uses[part.name] == 1 for part in group)
        else [Part(name, _whole(shapes[name]), stored=False)]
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
    return found if covered == len(indices) and all(_axes(it, shape) is not None for it in found) else []


def _axes(geometry: Geometry, whole: Sequence[int]) -> dict[int, tuple[int, int]] | None:
    """For each axis of the parameter that a part runs along: the part's own, and its step. None if it is no box."""
    shape, strides, offset = geometry
    axes = {}
    units = _whole(torch.Size(whole))[1]
    origin = np.unravel_index(offset, whole)
    for dim in (dim for dim, size in enumerate(shape) if size > 1):
        axis = next((axis for axis, unit in enumerate(units) if unit <= strides[dim] and whole[axis] > 1), None)
        if axis is None or axis in axes or strides[dim] % units[axis]:
            return None
        axes[axis] = (dim, strides[dim] // units[axis])
        if origin[axis] + (shape[dim] - 1) * axes[axis][1] >= whole[axis]:
            return None
    return axes
