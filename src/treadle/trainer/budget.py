"""How many tokens fit in a micro-batch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.accelerator.device import activation_memory, total_memory
from treadle.accelerator.offload import local
from treadle.config.roles import TrainConfig

Remedy = dict[str, int | bool]  # Keys of `train` that take less memory.
MIN_TOKENS, MAX_TOKENS = 512, 16384
STATE_BYTES = 18  # For a parameter that trains: master, gradient, two moments and a bf16 copy.


class Budget(NamedTuple):
    tokens: int
    elastic: bool  # Whether a shared prefix may come on top. On a CPU, `auto` is far from what the memory allows.


def token_bytes(config: TrainConfig, shape: Any, itemsize: int) -> int:
    """The bytes of activations that are saved for the backward pass, for one token on one device."""
    layer = layer_bytes(shape, itemsize, bool(config.lora))
    layers = getattr(shape, "num_hidden_layers", 1)
    recomputed = 2 * layer + layers * shape.hidden_size * 4
    # A pipeline's first stage has as many micro-batches under way as there are stages, so that saves nothing.
    return (recomputed if config.activation_checkpointing is True else layers * layer) // config.span


def layer_bytes(shape: Any, itemsize: int, adapters: bool = False) -> int:
    """The bytes of one token's activations in one layer."""
    width = shape.hidden_size
    heads = getattr(shape, "num_attention_heads", 1)
    mlp = _mlp_width(shape)
    each = getattr(shape, "head_dim", None) or width // heads
    attention = each * (heads + (getattr(shape, "num_key_value_heads", None) or heads))
    # Norms keep their inputs in fp32 whatever the precision, and so does each of peft's adapters.
    in_fp32 = 2 * width + attention + (5 * width + each * heads + mlp if adapters and itemsize < 4 else 0)
    return itemsize * (6 * width + 3 * attention + 4 * mlp) + 4 * in_fp32


def _mlp_width(shape: Any) -> int:
    """The MLP width that one token passes through. Each of its experts also copies it, going in and coming out."""
    dense = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    if experts := getattr(shape, "num_experts_per_tok", None):
        return experts * ((getattr(shape, "moe_intermediate_size", None) or dense) + shape.hidden_size // 2)
    return dense


def agree_on_budget(
    config: TrainConfig, shape: Any, dtype: torch.dtype, parameters: Iterable[Tensor], most: Callable[[int], int]
) -> Budget:
    """The token budget that all ranks use. `auto` follows from the model's shape and the device's total memory."""
    held = list(parameters)
    occupied = sum(local(it).numel() * (STATE_BYTES if it.requires_grad else it.itemsize) for it in held)
    device = held[0].device
    each = token_bytes(config, shape, dtype.itemsize)
    own = fitting(config, each, device, activation_memory(device, occupied, total_memory(device)))
    return own._replace(tokens=most(own.tokens))


def fitting(config: TrainConfig, each: int, device: torch.device, memory: int) -> Budget:
    if config.micro_batch_tokens != "auto":
        return Budget(config.micro_batch_tokens, False)
    return Budget(min(max(memory // each, MIN_TOKENS), MAX_TOKENS * config.context), device.type == "cpu")
