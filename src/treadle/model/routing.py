"""Router replay: records which experts a model's routers choose, and has them choose given ones instead.

Only the choice is replayed. The gate weights still come from the router's own scores, so it goes on learning.
Shapes: T tokens, L routers, E experts a token.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.compat.torch import wrap_forward
from treadle.compat.transformers import routers
from treadle.errors import InputError


def routed_layers(model: nn.Module) -> list[int]:
    """The number of each router's layer."""
    ours = set(routers(model))
    return [int(re.findall(r"\d+", name)[0]) for name, module in model.named_modules() if module in ours]


@dataclass
class Choices:
    """The experts chosen in one forward pass."""

    given: Tensor | None  # [T, L, E]
    made: dict[int, Tensor] = field(default_factory=dict)  # By router: what it chose, or would have.

    @property
    def own(self) -> Tensor:
        """[T, L, E]"""
        return torch.stack([self.made[layer] for layer in sorted(self.made)], dim=1)

    def array(self) -> NDArray[np.int16]:
        return self.own.to(torch.int16).numpy(force=True)


class Routing:
    def __init__(self, by_layer: Mapping[int, Any], top_k: int) -> None:
        """`by_layer` holds the routers, by their index among the layers of `Turn.experts`."""
        self.choices: Choices | None = None
        self._routers, self._top_k = by_layer, top_k
        for layer, router in by_layer.items():
            wrap_forward(router, functools.partial(self._route, layer))

    @classmethod
    def of(cls, model: nn.Module) -> "Routing":
        found = routers(model)
        return cls(dict(enumerate(found)), found[0].top_k)

    @contextlib.contextmanager
    def watching(self, given: Tensor | None = None) -> Iterator[Choices]:
        """Record or replay choices. It must span the backward pass too, where activation checkpointing routes again."""
        self.choices = Choices(given)
        try:
            yield self.choices
        finally:
            self.choices = None

    def _route(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.choices is None:
            return forward(*args, **kwargs)
        router = self._routers[layer]
        experts = getattr(router, "num_experts", None) or len(next(router.parameters()))
        with _Choosing(self.choices, layer, (experts, self._top_k)):
            output = forward(*args, **kwargs)
        if layer not in self.choices.made:
            raise InputError(f"algorithm.router_replay cannot follow how {type(router).__name__} chooses.")
        return output


class _Choosing(TorchFunctionMode):
    """Inside one router, turns the `topk` over all its experts into a gather."""

    def __init__(self, choices: Choices, layer: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self._choices, self._layer = choices, layer
        self._shape = shape  # How many it chooses from, and how many of them.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Some routers first pick groups of experts, with calls of other shapes.
        if func in (torch.topk, Tensor.topk) and (args[0].shape[-1], result.indices.shape[-1]) == self._shape:
            self._choices.made[self._layer] = result.indices.flatten(0, -2)
            if self._choices.given is not None:
                given = self._choices.given[:, self._layer].view_as(result.indices)
                return torch.return_types.topk((args[0].gather(-1, given), given))
        return result
