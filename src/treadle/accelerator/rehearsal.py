"""`TREADLE_REHEARSE=1` makes a CPU as unforgiving as a GPU, so that tests catch what would only fail there.

Offloading then really frees memory, released weights come back as NaN, and process groups check every collective.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.compat import megatron

_FACTORIES = {torch.arange, torch.as_tensor, torch.empty, torch.full, torch.ones, torch.tensor, torch.zeros}
_MARK = "_treadle_on_host"


def rehearsing() -> bool:
    return os.environ.get("TREADLE_REHEARSE") == "1"


def rehearse_megatron() -> None:
    """Call before megatron-core is imported. It assumes CUDA, so without a GPU its CUDA calls are stubbed."""
    if not torch.cuda.is_available():
        megatron.run_without(torch.cuda)


def on_host(tensor: Tensor) -> bool:
    """Whether a tensor is known to be one that would not be on the GPU, if there were one."""
    return getattr(tensor, _MARK, False) or (tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0)


class MarkHostTensors(TorchFunctionMode):
    """Marks the tensors that are made without naming a device, until they are moved."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _FACTORIES and "device" not in (kwargs or {}):
            setattr(result, _MARK, True)
        elif func is Tensor.to:
            vars(result).pop(_MARK, None)
        return result
