"""A causal language model as the engine and the trainer both use it: hidden states first, and the head apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.attention import Layer, Plan
from treadle.model.head import Head
from treadle.model.routing import Routing


@dataclass(frozen=True)
class SeenAttention:
    """What one layer gives the attention function."""

    heads: int  # Of queries.
    key: torch.Size  # Of one token.
    value: torch.Size
    layer: Layer


@dataclass(frozen=True)
class Capabilities:
    """Which shortcuts give this model's stock results. `probe` finds out."""

    head: tuple[float, float | None] | None = None  # The scale and soft cap of a head that is one linear layer.
    attention: tuple[SeenAttention, ...] = ()
    stock_cache: bool = False  # On the plain path: whether transformers' cache can serve a batch that changes.

    @property
    def packs(self) -> bool:
        """Whether the model is on the fast path, where our attention function is all that mixes tokens."""
        return bool(self.attention)


class Policy(nn.Module):
    def __init__(self, model: Any, capabilities: Capabilities, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.capabilities = capabilities
        self.dtype = dtype  # Of the computation. A sharded model stores its parameters in another.
        self.routing: Routing | None = None  # Only for router replay.

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def split(self) -> bool:
        """Whether it is sharded across ranks."""
        return any(hasattr(parameter, "device_mesh") for parameter in self.parameters())

    @property
    def head(self) -> Head:
        if self.capabilities.head is None:
            return Head(None)
        linear = self.model.get_output_embeddings()
        return Head(linear.weight, linear.bias, *self.capabilities.head)

    def packed(self, tokens: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        """The hidden states of a flat packed batch."""
        return self.run(tokens[None], position_ids=positions[None], use_cache=False, plan=plan)[0].squeeze(0)

    def run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """The stock forward pass. Returns what it would have given its head, and its cache."""
        if self.capabilities.head is None:
            output = self.model(input_ids=tokens, **options)
            return output.logits, output.get("cache")
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]  # The head then runs on no tokens.

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            output = self.model(input_ids=tokens, **options)
        return taken[0], output.get("cache")
