"""Frees the device memory behind tensors and brings it back. Each tensor and each view stays the same object."""

import itertools
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.accelerator.device import release_device_memory, synchronize
from treadle.accelerator.rehearsal import rehearsing
from treadle.accelerator.transfers import SharedBuffer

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
