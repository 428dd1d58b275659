"""Which device computes, in what precision, and with how much memory."""

import contextlib
import gc
import math
import os
from collections.abc import Iterator

import psutil
import torch

from treadle.accelerator.kinds import MPS, accelerator
from treadle.accelerator.matmul import limit_caches
from treadle.compat.glibc import keep_freed_memory, return_freed_memory
from treadle.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_WORKSPACE = 768 << 20  # Bytes. A CPU's matmuls are at full speed long before its memory runs out.


def pick_device() -> torch.device:
    kind = accelerator()
    if not kind.module.is_available():
        return torch.device("cpu")
    return torch.device(kind.type, torch.accelerator.current_device_index())


def gpu_count() -> int:
    return accelerator().module.device_count()  # Unlike `is_available`, this does not start CUDA.


def visible_gpus() -> tuple[str, ...]:
    """This process's, by the names that would give them to a child."""
    listed = os.environ.get(accelerator().visible)
    names = listed.split(",") if listed else map(str, range(gpu_count()))
    return tuple(name.strip() for name in names)[: gpu_count()]


def use_gpu(index: int) -> None:
    if accelerator().module.is_available():
        torch.accelerator.set_device_index(index)


def gpu_name() -> str:
    kind = accelerator()
    return "Apple GPU" if kind is MPS else kind.module.get_device_name()


def gpu_uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def allocated_memory() -> int:
    return torch.mps.current_allocated_memory() if accelerator() is MPS else accelerator().module.memory_allocated()


def prepare_device() -> torch.device:
    """`pick_device`, for a process that is about to load a model."""
    device = pick_device()
    if device.type == "cpu":
        keep_freed_memory()
        limit_caches()
    elif device.type == "cuda":  # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if device.type != "cpu" and _has_bf16(device) else torch.float32
    if precision == "bf16" and device.type != "cpu" and not _has_bf16(device):
        raise InputError(f"precision is bf16, which {gpu_name()} lacks. Use fp16 or fp32.")
    return PRECISIONS[precision]


def precision_of(dtype: torch.dtype) -> str:
    return next(name for name, it in PRECISIONS.items() if it == dtype)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return accelerator().module.is_bf16_supported(including_emulation=False)


def precise(tensor: torch.Tensor) -> torch.Tensor:
    """In fp64, for a long sum, or in fp32 on a device that lacks it."""
    return tensor.float() if tensor.device.type in ("mps", "npu") else tensor.double()


def exp(tensor: torch.Tensor) -> torch.Tensor:
    """On a CPU torch takes `exp` from MKL, which on AMD's processors is several times as slow as its own `exp2`."""
    return (tensor * math.log2(math.e)).exp2_() if tensor.is_cpu else tensor.exp()


def total_memory(device: torch.device) -> int:
    """In bytes. Sizes are derived from this and never from what is free, which would make runs differ."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return accelerator().module.get_device_properties(device).total_memory


def usable_memory(total: int) -> int:
    """How many of a GPU's bytes can be planned with. The rest is for the driver and for fragmentation."""
    return int(0.95 * total)


def activation_memory(device: torch.device, occupied: int, total: int) -> int:
    """Bytes to spend on a micro-batch, beside `occupied` bytes of weights and optimizer state."""
    if device.type != "cpu":
        return max(usable_memory(total) - occupied, 0) * 3 // 4
    return CPU_WORKSPACE


def tile_elements(device: torch.device) -> int:
    """How large a temporary should be: small enough for a CPU's cache, large enough to keep a GPU busy."""
    return 1 << 20 if device.type == "cpu" else 1 << 26


def kept_logits(device: torch.device) -> int:
    """How many of a micro-batch's logits are worth their memory, to spare computing them again."""
    return 1 << 26 if device.type == "cpu" else 0


def release_memory() -> None:
    """Give back to the system whatever is no longer used."""
    gc.collect()
    kind = accelerator()
    if kind is MPS or kind.module.is_initialized():
        kind.module.empty_cache()
    return_freed_memory()


def release_device_memory(device: torch.device) -> None:
    """Let another process on this GPU have what torch has cached."""
    if device.type != "cpu":
        accelerator().module.empty_cache()


@contextlib.contextmanager
def half_the_cores() -> Iterator[None]:
    """For two processes that work at once on one device. With more threads than cores, each waits for the other's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def make_room(device: torch.device) -> None:
    """NCCL allocates outside torch's cache, so it can run out of memory while the cache sits on plenty."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 1 << 30:
        torch.cuda.empty_cache()


def memory_report(device: torch.device) -> str:
    if device.type in ("cpu", "mps"):
        return (
            f"Memory: {psutil.virtual_memory().available / 2**30:.1f} of {total_memory(device) / 2**30:.1f} GiB free."
        )
    module = accelerator().module
    sizes = (*module.mem_get_info(device), module.memory_allocated(device), module.memory_reserved(device))
    free, total, used, cached = (f"{size / 2**30:.1f}" for size in sizes)
    return f"Memory of {device}: {free} of {total} GiB free. torch has reserved {cached}, of which {used} is in use."
