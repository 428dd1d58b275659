"""Reads a bucket of weights from a replica's staging buffer. It runs in the server's Python, which has no Treadle."""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing import reductions

_open: dict[str, torch.Tensor] = {}  # The buffer that was last used, by its ticket.


def tensors(bucket: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The bucket's tensors, as copies: a loader may keep one until a later bucket brings its other half."""
    buffer = _buffer(bucket["tickets"])
    for name, dtype, shape, start, end in bucket["tensors"]:
        yield name, buffer[start:end].view(getattr(torch, dtype)).view(shape).clone()
    if buffer.is_cuda:
        torch.cuda.synchronize()  # Once the server has answered, the buffer is filled again.


def load_into(model: Any, named: list[tuple[str, torch.Tensor]]) -> None:
    """SGLang's custom weight loader."""
    model.load_weights(list(tensors(json.loads(named[0][0]))))


def _buffer(tickets: list[dict[str, Any]]) -> torch.Tensor:
    """Map the staging buffer. A ticket is one device's IPC handle or file, and each rank opens its own."""
    ticket = next(it for it in tickets if it["node"] == os.environ["TREADLE_NODE"])
    if "gpu" in ticket:
        device = torch.cuda.current_device()
        ticket = next(it for it in tickets if it["gpu"] == str(torch.cuda.get_device_properties(device).uuid))
    if ticket["name"] not in _open:
        _open.clear()
        if "gpu" in ticket:
            handle = [bytes.fromhex(value) if isinstance(value, str) else value for value in ticket["handle"]]
            layout = (torch.Tensor, (ticket["size"],), (1,), 0, torch.storage.TypedStorage, torch.uint8)
            _open[ticket["name"]] = reductions.rebuild_cuda_tensor(*layout, device, *handle)
        else:
            _open[ticket["name"]] = torch.from_file(ticket["path"], True, ticket["size"], dtype=torch.uint8)
    return _open[ticket["name"]]
