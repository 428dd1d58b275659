"""Activation checkpointing: a layer's backward pass computes it again, and so need not remember it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def marked_layers(model: nn.Module) -> list[nn.Module]:
    """transformers' own switch for these works only in training mode, which would also turn dropout on."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recompute(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
