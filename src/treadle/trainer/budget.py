"""How many tokens fit in a micro-batch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.config.roles import TrainConfig
from treadle.devices.accelerator import activation_memory, total_memory
from treadle.devices.offload import local

MIN_TOKENS, MAX_TOKENS = 512, 16384
STATE_BYTES = 18  # For a parameter that trains: master, gradient, two moments and a bf16 copy.


class Budget(NamedTuple):
    tokens: int
    elastic: bool  # Whether a shared prefix may come on top. On a CPU, `auto` is far from what the memory allows.


def token_bytes(config: TrainConfig, shape: Any, itemsize: int) -> int:
    """What a backward pass remembers of one token, on one device."""
    width, layers = shape.hidden_size, getattr(shape, "num_hidden_layers", 1)
    # A layer keeps about 24 values for each unit of width, some of them in fp32 whatever the precision.
    layer = width * (20 * itemsize + 16)
    # A pipeline's first stage has as many micro-batches under way as there are stages, so that saves nothing.
    return (2 * layer + layers * width * 4 if config.activation_checkpointing else layers * layer) // config.span


def agree_on_budget(
    config: TrainConfig, shape: Any, dtype: torch.dtype, parameters: Iterable[Tensor], most: Callable[[int], int]
) -> Budget:
    """`auto` is worked out from the model's shape and the device's size, so it is the same in every run."""
    held = list(parameters)
    occupied = sum(local(it).numel() * (STATE_BYTES if it.requires_grad else it.itemsize) for it in held)
    device, each = held[0].device, token_bytes(config, shape, dtype.itemsize)
    own = fitting(config, each, device, activation_memory(device, occupied, total_memory(device)))
    return own._replace(tokens=most(own.tokens))


def fitting(config: TrainConfig, each: int, device: torch.device, memory: int) -> Budget:
    if config.micro_batch_tokens != "auto":
        return Budget(config.micro_batch_tokens, False)
    return Budget(min(max(memory // each, MIN_TOKENS), MAX_TOKENS * config.context), device.type == "cpu")
