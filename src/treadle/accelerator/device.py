"""Which device computes, in what precision, and with how much memory."""

import contextlib
import gc
import os
from collections.abc import Iterator

import psutil
import torch

from treadle.accelerator.matmul import limit_caches
from treadle.compat.glibc import keep_freed_memory, return_freed_memory
from treadle.errors import InputError

CPU_WORKSPACE = 768 << 20  # Bytes. A CPU's matmuls are at full speed long before its memory runs out.


def pick_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_count() -> int:
    return torch.cuda.device_count()  # Unlike `is_available`, this does not start CUDA.


def visible_gpus() -> tuple[str, ...]:
    """This process's, by the names that would give them to a child."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        tuple(name.strip() for name in names.split(","))[: gpu_count()]
        if names
        else tuple(map(str, range(gpu_count())))
    )


def use_gpu(index: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(index)


def gpu_name() -> str:
    return torch.cuda.get_device_name()


def gpu_uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def allocated_memory() -> int:
    return torch.cuda.memory_allocated()


def prepare_device() -> torch.device:
    """`pick_device`, for a process that is about to load a model."""
    device = pick_device()
    if device.type == "cpu":
        keep_freed_memory()
        limit_caches()
    else:  # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    gpu_has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and device.type == "cuda" and not gpu_has_bf16:
        raise InputError(f"precision is bf16, which {torch.cuda.get_device_name(device)} lacks. Use fp32.")
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and gpu_has_bf16) else torch.float32


def total_memory(device: torch.device) -> int:
    """In bytes. Sizes are derived from this and never from what is free, which would make runs differ."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def usable_memory(total: int) -> int:
    """How many of a GPU's bytes can be planned with. The rest is for the driver and for fragmentation."""
    return int(0.95 * total)


def activation_memory(device: torch.device, occupied: int, total: int) -> int:
    """Bytes to spend on a micro-batch, beside `occupied` bytes of weights and optimizer state."""
    if device.type == "cuda":
        return max(usable_memory(total) - occupied, 0) * 3 // 4
    return CPU_WORKSPACE


def tile_elements(device: torch.device) -> int:
    """How large a temporary should be: small enough for a CPU's cache, large enough to keep a GPU busy."""
    return 1 << 26 if device.type == "cuda" else 1 << 20


def release_memory() -> None:
    """Give back to the system whatever is no longer used."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return_freed_memory()


def release_device_memory(device: torch.device) -> None:
    """Let another process on this GPU have what torch has cached."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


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
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def make_room(device: torch.device) -> None:
    """NCCL allocates outside torch's cache, so it can run out of memory while the cache sits on plenty."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 1 << 30:
        torch.cuda.empty_cache()


def memory_report(device: torch.device) -> str:
    if device.type != "cuda":
        return (
            f"Memory: {psutil.virtual_memory().available / 2**30:.1f} of {total_memory(device) / 2**30:.1f} GiB free."
        )
    sizes = (*torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device))
    free, total, used, cached = (f"{size / 2**30:.1f}" for size in sizes)
    return f"Memory of {device}: {free} of {total} GiB free. torch has reserved {cached}, of which {used} is in use."
