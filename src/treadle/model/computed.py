"""Weights that are computed at each use, from what is stored: quantised ones, and fused experts with adapters.

They are torch's parametrizations, so whatever reads `module.weight` gets the computed one.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from treadle.compat.torch import change_class


def compute_with(module: nn.Module, name: str, step: nn.Module) -> None:
    """From now on, the module's weight `name` is what `step` makes of it."""
    if not parametrize.is_parametrized(module):
        change_class(module, _recomputing(type(module)))
    parametrize.register_parametrization(module, name, step, unsafe=True)


def store_as(module: Any, name: str, stored: Tensor, decode: nn.Module) -> None:
    """Hold a frozen weight in another form. Decoding comes before any other step."""
    parameter = nn.Parameter(stored, requires_grad=False)
    if parametrize.is_parametrized(module, name):
        module.parametrizations[name].original = parameter
        module.parametrizations[name].insert(0, decode)
    else:
        setattr(module, name, parameter)
        compute_with(module, name, decode)


def computed_weights(model: nn.Module) -> dict[str, Any]:
    """The steps of each, by its `plain_name`."""
    lists = ((name, it) for name, it in model.named_modules() if isinstance(it, parametrize.ParametrizationList))
    return {plain_name(f"{name}.original"): steps for name, steps in lists}


def plain_name(name: str) -> str:
    """What is stored is named as the weight was, and a step's own parameters as if they were inside that."""
    return re.sub(r"\.parametrizations\.(\w+)\.(original|\d+)\b", r".\1", name)


def _recomputing(kind: Any) -> type[nn.Module]:
    """Autograd would hold every computed weight until the backward pass, so that pass computes them again."""

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with parametrize.cached():
            return kind.forward(self, *args, **kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(self, *args, **kwargs)
        return checkpoint(run, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})
