"""The kinds of accelerator, and the names that torch, its collectives and Ray have for each."""

import os
from typing import Any, NamedTuple

import torch

from treadle.errors import InputError


class Accelerator(NamedTuple):
    type: str  # Of a `torch.device`.
    backend: str | None  # Of its collectives. Without one, it serves a single process.
    visible: str  # The variable that says which devices a process sees.
    resource: str  # Ray's.

    @property
    def module(self) -> Any:
        """Such as `torch.xpu`, for what `torch.accelerator` lacks."""
        return getattr(torch, self.type)


CUDA = Accelerator("cuda", "nccl", "CUDA_VISIBLE_DEVICES", "GPU")
ROCM = Accelerator("cuda", "nccl", "HIP_VISIBLE_DEVICES", "GPU")  # torch gives HIP and RCCL the names of NVIDIA's.
XPU = Accelerator("xpu", "xccl", "ZE_AFFINITY_MASK", "GPU")
NPU = Accelerator("npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES", "NPU")
MPS = Accelerator("mps", None, CUDA.visible, CUDA.resource)


def accelerator() -> Accelerator:
    """The kind that this torch was built for, whether or not one is present, and CUDA for any other build.

    It starts no driver, so a worker can still set the variable afterwards.
    """
    built = getattr(torch.accelerator.current_accelerator(), "type", None)
    asked = os.environ.get("TREADLE_DEVICE")
    if asked and asked != "mps":
        raise InputError(f"TREADLE_DEVICE is `{asked}`, but can only be mps. Any other accelerator is found by itself.")
    if asked and not torch.backends.mps.is_available():
        raise InputError("TREADLE_DEVICE is mps, but torch finds no Apple GPU here.")
    if asked:
        return MPS
    return ROCM if torch.version.hip else {"xpu": XPU, "npu": NPU}.get(str(built), CUDA)
