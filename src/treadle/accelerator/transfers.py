"""Moving tensors between host and device: copies that let the host run ahead, pinned buffers, and offloading.

A plain `.to` or `.cpu` waits for all queued work. An offloaded tensor, and each view of it, stays the same object.
"""

import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.accelerator.device import release_device_memory, synchronize
from treadle.accelerator.rehearsal import rehearsing
from treadle.compat.torch import without_expandable_segments

_BLOCK = 1 << 20
_PORTABLE = 1  # cudaHostRegisterPortable


def shareable(*shape: int, device: torch.device) -> Tensor:
    """Bytes on a GPU that another process can map, however torch's allocator is set up."""
    with without_expandable_segments():
        return torch.empty(shape, dtype=torch.uint8, device=device)


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    if device.type == "mps":  # It has no pinned memory, which alone outlives a copy that is under way.
        return tensor.to(device)
    return (tensor if device.type == "cpu" else tensor.pin_memory()).to(device, non_blocking=True)


class Download:
    """An asynchronous copy to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        on_host = all(it.is_cpu for it in tensors)
        self._arrived = None if on_host else torch.accelerator.current_stream().record_event()

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._copies

    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self.tensors()]


class SharedBuffer:
    """Host memory that a child can read through a file descriptor. It has no name, so it cannot be left behind."""

    def __init__(self, size: int, source: torch.device, lazy: bool = False) -> None:
        """It is pinned if CUDA or ROCm is the `source` that fills it. Else, if `lazy`, its pages come later."""
        self._pinned = source.type == "cuda"
        lazy = lazy and not self._pinned
        self.descriptor = _in_memory(size) if hasattr(os, "memfd_create") else _on_disk(size)
        pages = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | (0 if lazy else getattr(mmap, "MAP_POPULATE", 0)))
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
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


_ALIGNMENT = 256


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


class Offload:
    def __init__(self, keep: bool, constant: bool = False) -> None:
        """With `keep`, the contents move to host memory. Without it, they are lost. `constant` ones are copied once."""
        self._keep, self._constant = keep, constant
        self._away: list[tuple[torch.UntypedStorage, int]] = []
        self._copies: list[Tensor] = []  # Reused, since pinning memory is slow.

    def release(self, tensors: Iterable[Tensor]) -> None:
        """Free the tensors' device memory. It does nothing if they are already offloaded."""
        if self._away:
            return
        # A CPU has nowhere else to keep the contents.
        movable = (it for it in tensors if not (self._keep and it.is_cpu and not rehearsing()))
        storages = {it.data_ptr(): it for it in (local(tensor).untyped_storage() for tensor in movable)}
        if not (leaving := [(it, it.nbytes()) for it in storages.values() if it.nbytes()]):
            return
        sizes, device = [size for _, size in leaving], leaving[0][0].device
        fresh = self._keep and sizes != [len(copy) for copy in self._copies]
        if fresh:
            self._copies = self._host_memory(sizes, device)
        for place, (storage, _) in enumerate(leaving):
            if fresh or (self._keep and not self._constant):
                self._copies[place].copy_(_bytes(storage), non_blocking=True)
        synchronize(device)
        for storage, _ in leaving:
            storage.resize_(0)
        self._away = leaving
        release_device_memory(device)

    def restore(self) -> None:
        for place, (storage, size) in enumerate(self._away):
            storage.resize_(size)
            if self._keep:
                _bytes(storage).copy_(self._copies[place], non_blocking=True)
            elif rehearsing():
                _bytes(storage).fill_(0xFF)  # NaN in every float format.
        self._away = []

    def _host_memory(self, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        """One pinned buffer of their size. torch's own pinned memory would round each up to a power of two."""
        starts = list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))
        buffer = SharedBuffer(starts[-1], device)
        weakref.finalize(self, buffer.close).atexit = False
        return [buffer.bytes[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
