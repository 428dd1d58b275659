"""Frees the device memory behind tensors and brings it back. Each tensor and each view stays the same object."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.devices.accelerator import release_device_memory
from treadle.devices.rehearsal import rehearsing


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


class Offload:
    def __init__(self, keep: bool) -> None:
        """With `keep`, the contents wait in host memory. Without it, they are lost."""
        self._keep = keep
        self._away: list[tuple[torch.UntypedStorage, int]] = []
        self._copies: dict[int, Tensor] = {}  # Reused, since pinning memory is slow.

    def release(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = local(tensor).untyped_storage()
            # A CPU has nowhere else to keep the contents.
            if not (size := storage.nbytes()) or (self._keep and tensor.is_cpu and not rehearsing()):
                continue
            if self._keep:
                place = len(self._away)
                if place not in self._copies or len(self._copies[place]) != size:
                    self._copies[place] = torch.empty(size, dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._copies[place].copy_(_bytes(storage))
            storage.resize_(0)
            self._away.append((storage, size))
        if self._away:
            release_device_memory(self._away[0][0].device)

    def restore(self) -> None:
        for place, (storage, size) in enumerate(self._away):
            storage.resize_(size)
            if self._keep:
                _bytes(storage).copy_(self._copies[place])
            elif rehearsing():
                _bytes(storage).fill_(0xFF)  # NaN in every float format.
        self._away = []


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
