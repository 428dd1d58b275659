"""One bucket's room on a replica's device, which the server beside it maps: through CUDA IPC, or as shared memory."""

import os
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from treadle.accelerator.transfers import shareable
from treadle.devices.shared_buffer import SharedBuffer
from treadle.weights.buckets import Piece


class Staging:
    def __init__(self, size: int, device: torch.device) -> None:
        self.ticket: dict[str, Any] = {"name": secrets.token_hex(8), "size": size}
        if device.type == "cuda":
            self.bytes = shareable(size, device=device)
            handle = reduce_tensor(self.bytes)[1][7:]  # What `rebuild_cuda_tensor` takes after the device.
            self.ticket["gpu"] = str(torch.cuda.get_device_properties(device).uuid)
            self.ticket["handle"] = [value.hex() if isinstance(value, bytes) else value for value in handle]
        else:
            self.bytes = (buffer := SharedBuffer(size, device)).bytes
            self.ticket["path"] = f"/proc/{os.getpid()}/fd/{buffer.descriptor}"


def describe(pieces: Sequence[Piece], tickets: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For `guest.treadle_bucket`. Each piece is a whole tensor."""
    rows = [
        (it.spec.name, str(it.spec.dtype).removeprefix("torch."), it.spec.shape, it.offset, it.end) for it in pieces
    ]
    return {"tickets": list(tickets), "tensors": rows}
