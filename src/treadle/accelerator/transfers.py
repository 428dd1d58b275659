"""Copies between host and device that let the host run ahead. A plain `.to` or `.cpu` waits for all queued work."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.compat.torch import without_expandable_segments


def shareable(*shape: int, device: torch.device) -> Tensor:
    """Bytes on a GPU that another process can map, however torch's allocator is set up."""
    with without_expandable_segments():
        return torch.empty(shape, dtype=torch.uint8, device=device)


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host. Reading them waits only for the work that was queued before they left."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if any(it.is_cuda for it in tensors) else None

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._copies

    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self.tensors()]
