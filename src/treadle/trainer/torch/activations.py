"""What a backward pass has to remember: how much of it fits, and how to remember less."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.config.roles import TrainConfig
from treadle.devices.accelerator import activation_memory
from treadle.errors import InputError
from treadle.model.policy import Policy

MIN_TOKENS, MAX_TOKENS = 512, 16384
STATE_BYTES = 18  # For a parameter: master, gradient, two moments and a bf16 copy.


def micro_batch_tokens(config: TrainConfig, policy: Policy, shards: int) -> int:
    """`auto` is worked out from the model's shape and the device's size, so it is the same in every run."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    shape = policy.model.config.get_text_config(decoder=True)
    width, layers = shape.hidden_size, getattr(shape, "num_hidden_layers", 1)
    # A layer keeps about 24 values for each unit of width, some of them in fp32 whatever the precision.
    layer = width * (20 * policy.dtype.itemsize + 16)
    token = 2 * layer + layers * width * 4 if config.activation_checkpointing else layers * layer
    occupied = sum(p.numel() * (STATE_BYTES if p.requires_grad else p.itemsize) for p in policy.parameters()) // shards
    return min(max(activation_memory(policy.device, occupied) // token, MIN_TOKENS), MAX_TOKENS)


def checkpoint_layers(policy: Policy) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    layers = [module for module in policy.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"train.activation_checkpointing: {type(policy.model).__name__} does not mark its layers.")
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
