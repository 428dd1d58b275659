"""How many tokens fit in a micro-batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treadle.config.roles import TrainConfig
from treadle.devices.accelerator import activation_memory, total_memory
from treadle.devices.offload import local

MIN_TOKENS, MAX_TOKENS = 512, 16384
STATE_BYTES = 18  # For a parameter that trains: master, gradient, two moments and a bf16 copy.


def token_bytes(config: TrainConfig, shape: Any, itemsize: int) -> int:
    """What a backward pass remembers of one token, on one device."""
    width, layers = shape.hidden_size, getattr(shape, "num_hidden_layers", 1)
    # A layer keeps about 24 values for each unit of width, some of them in fp32 whatever the precision.
    layer = width * (20 * itemsize + 16)
    # A pipeline's first stage has as many micro-batches under way as there are stages, so that saves nothing.
    return (2 * layer + layers * width * 4 if config.activation_checkpointing else layers * layer) // config.span


def micro_batch_tokens(config: TrainConfig, shape: Any, dtype: torch.dtype, parameters: Iterable[Tensor]) -> int:
    """`auto` is worked out from the model's shape and the device's size, so it is the same in every run."""
    held = list(parameters)
    occupied = sum(local(it).numel() * (STATE_BYTES if it.requires_grad else it.itemsize) for it in held)
    memory = activation_memory(held[0].device, occupied, total_memory(held[0].device))
    return fitting_tokens(config, token_bytes(config, shape, dtype.itemsize), memory)


def fitting_tokens(config: TrainConfig, each: int, memory: int) -> int:
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    return min(max(memory // each, MIN_TOKENS), MAX_TOKENS * config.context)
