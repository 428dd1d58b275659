"""Copies between host and device that let the host run ahead. A plain `.to` or `.cpu` waits for all queued work."""

import mmap
import os
import tempfile
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.compat.torch import without_expandable_segments

_BLOCK = 1 << 20
_PORTABLE = 1  # cudaHostRegisterPortable


def shareable(*shape: int, device: torch.device) -> Tensor:
    """Bytes on a GPU that another process can map, however torch's allocator is set up."""
    with without_expandable_segments():
        return torch.empty(shape, dtype=torch.uint8, device=device)


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    """An asynchronous copy to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if any(it.is_cuda for it in tensors) else None

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._copies

    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self.tensors()]


class SharedBuffer:
    """Host memory that a child can read through a file descriptor. It has no name, so it cannot be left behind."""

    def __init__(self, size: int, source: torch.device) -> None:
        """It is pinned if `source`, the device that fills it, is a GPU."""
        self.descriptor = _in_memory(size) if hasattr(os, "memfd_create") else _on_disk(size)
        pages = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._pinned = source.type == "cuda"
        if self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), size, _PORTABLE))

    def close(self) -> None:
        """The memory goes with the last view of it."""
        if self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr()))
        os.close(self.descriptor)


def _in_memory(size: int) -> int:
    """An anonymous file in memory. It avoids /dev/shm, which containers keep tiny."""
    descriptor = os.memfd_create("treadle")
    os.ftruncate(descriptor, size)
    return descriptor


def _on_disk(size: int) -> int:
    with tempfile.TemporaryFile() as file:
        for _ in range(0, size, _BLOCK):  # A full disk then raises here, and does not kill us at a page fault.
            file.write(bytes(_BLOCK))
        return os.dup(file.fileno())
