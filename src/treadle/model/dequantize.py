"""A checkpoint that ships quantised, read as the plain one that it stands for: FP8, or gpt-oss's MXFP4."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.compat.transformers import unpack_mxfp4
from treadle.errors import InputError

_FP8_SCALES = "_scale_inv"  # Despite the name, they multiply.
_BLOCKS, _SCALES = "_blocks", "_scales"


def can_read(method: str, model_type: str) -> bool:
    return method == "fp8" or (method == "mxfp4" and model_type == "gpt_oss")


def plain_files(files: Mapping[str, str]) -> dict[str, str]:
    """From the file of each stored tensor to that of each plain one."""
    plain = {}
    for name, file in files.items():
        if name.endswith(_BLOCKS) and name.removesuffix(_BLOCKS) + _SCALES in files:
            plain[name.removesuffix(_BLOCKS)] = file
        elif not _is_scale(name, files):
            plain[name] = file
    return plain


def _is_scale(name: str, stored: Container[str]) -> bool:
    if name.endswith(_SCALES):
        return name.removesuffix(_SCALES) + _BLOCKS in stored
    return name.endswith((_FP8_SCALES, "activation_scale"))


def plain_tensor(
    name: str, stored: Container[str], read: Callable[[str], Tensor], settings: Mapping[str, Any]
) -> Tensor:
    """`settings` are the config's `quantization_config`."""
    if name not in stored:
        return unpack_mxfp4(read(name + _BLOCKS), read(name + _SCALES))
    tensor = read(name)
    in_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
    if in_fp8 != (name + _FP8_SCALES in stored):
        lack = f"has no {name}{_FP8_SCALES}" if in_fp8 else "is not FP8"
        raise InputError(f"{name} is in a format that Treadle cannot dequantise: it is {tensor.dtype}, and {lack}.")
    if not in_fp8:
        return tensor
    return _scaled(name, tensor, read(name + _FP8_SCALES), settings.get("weight_block_size") or tensor.shape[-2:])


def _scaled(name: str, codes: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
    """A matrix's last blocks may be cut short."""
    *experts, rows, columns = codes.shape
    grid = (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if not scales.is_floating_point() or (scales.shape != grid and not scales.numel() == math.prod(grid) == 1):
        raise InputError(f"{name} needs {grid} float scales, and has {tuple(scales.shape)} of {scales.dtype}.")
    by_row = scales.float().view(grid).repeat_interleave(block[0], -2)[..., :rows, :]
    return codes.to(torch.float32) * by_row.repeat_interleave(block[1], -1)[..., :columns]
