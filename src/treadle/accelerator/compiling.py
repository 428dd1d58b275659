"""`torch.compile` for each of a model's layers, where a backward pass follows. Identical layers share code."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.accelerator.choice import noise, trusted
from treadle.compat.torch import wrap_forward

Forward = Callable[..., Any]


class CompiledLayers:
    """The first call of a layer is also run eagerly, forward and backward. If the two differ, all stay eager."""

    def __init__(self, layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self.working: bool | None = None
        self._dtype = dtype
        for layer in layers:
            # Otherwise the compiler autotunes its reductions, which changes their rounding.
            compiled = torch.compile(layer.forward, dynamic=True, options={"deterministic": True})
            wrap_forward(layer, functools.partial(self._call, compiled))

    def _call(self, compiled: Forward, eager: Forward, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or hidden.shape[1] == 1:  # A size of 1 would be compiled apart.
            return eager(hidden, *args, **kwargs)

        def forward_backward(forward: Forward) -> tuple[Tensor, Tensor]:
            # What the trial saves must not be taken for the layer's saved tensors under activation checkpointing.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                given = hidden.detach().requires_grad_()
                output = forward(given, *args, **kwargs)
            output = output[0] if isinstance(output, tuple) else output
            upstream = noise(output.shape[-1], like=output).expand_as(output).contiguous()
            return output.detach(), torch.autograd.grad(output, given, upstream)[0]

        if self.working is None:
            self.working = trusted(
                "torch.compile", self._dtype, lambda: (forward_backward(compiled), forward_backward(eager))
            )
        return (compiled if self.working else eager)(hidden, *args, **kwargs)
