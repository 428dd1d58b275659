"""What a plan needs to know of the hardware."""

import math
from dataclasses import dataclass

import psutil
import torch

from treadle.devices.accelerator import pick_device, pick_dtype, total_memory


@dataclass(frozen=True)
class Machine:
    device: torch.device
    memory: int  # Of one GPU, or of the whole machine where it has none.
    itemsize: int  # Of the computation.
    node_devices: int
    host_memory: float = math.inf  # Of a node that has GPUs.


def this_machine(precision: str, node_devices: int, device: torch.device | None = None) -> Machine:
    device = device or pick_device()
    itemsize = pick_dtype(precision, device).itemsize
    return Machine(device, total_memory(device), itemsize, node_devices, psutil.virtual_memory().total)
