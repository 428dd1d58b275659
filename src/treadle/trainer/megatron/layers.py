"""The layers that Treadle puts into megatron-core's model. Shapes: T tokens, V of them images', W the model's width."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from treadle.model.attention import Layer, Plan
from treadle.model.linear_attention import follow_trees
from treadle.model.routing import Choices, Routing


@dataclass(frozen=True)
class ImageFeatures:
    places: Tensor  # [V] Among this rank's tokens.
    levels: Tensor  # [levels, V, 1, W] The first stands for the embeddings, and the others follow the first layers.


@dataclass(frozen=True)
class MicroBatchState:
    """What one micro-batch's layers need. It travels in the place of the attention mask."""

    plan: Plan
    rope: tuple[Tensor, Tensor]  # Cosines and sines, [T, 1, rotated width] each.
    images: ImageFeatures | None
    routing: Routing | None
    choices: Choices

    def enter_layer(self) -> None:
        """A pipeline has several micro-batches under way, and the layer's router must follow this one."""
        if self.routing:
            self.routing.choices = self.choices


class TreeAttention(nn.Module):
    def __init__(self, window: int | None, **_: Any) -> None:
        super().__init__()
        self._window = window

    def forward(self, query: Tensor, key: Tensor, value: Tensor, current: MicroBatchState, **_: Any) -> Tensor:
        """[T, 1, heads, width] each."""
        current.enter_layer()
        query, key = (_rotated(it[:, 0], *current.rope) for it in (query, key))
        layer = Layer(query.shape[-1] ** -0.5, self._window)
        return current.plan.attend(query, key, value[:, 0], layer).flatten(1)[:, None]


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, on as much of each head as the cosines cover."""
    width = cos.shape[-1]
    first, second = heads[..., :width].chunk(2, dim=-1)
    turned = heads[..., :width] * cos + torch.cat([-second, first], dim=-1) * sin
    return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], dim=-1)


class LinearAttention(nn.Module):
    """transformers' gated delta net, on this rank's heads. megatron-core's own takes no packed samples."""

    def __init__(self, config: Any, layer_number: int, kind: Any, shape: Any, **_: Any) -> None:
        super().__init__()
        own = copy.copy(shape)
        own.linear_num_key_heads //= config.tensor_model_parallel_size
        own.linear_num_value_heads //= config.tensor_model_parallel_size
        self.stock = kind(own, layer_number - 1)
        follow_trees([self.stock])
        sum_gradients(self.stock.norm.weight)

    def forward(self, hidden: Tensor, attention_mask: MicroBatchState, **_: Any) -> tuple[Tensor, None]:
        attention_mask.enter_layer()
        everyone = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        partial = self.stock(everyone.transpose(0, 1), plan=attention_mask.plan).transpose(0, 1)
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial), None


class GatedSharedExpert(SharedExpertMLP):  # type: ignore[misc]
    """In megatron-core's own, the gate is no layer, and so can take no adapter."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, **options)
        self.gate = nn.Linear(config.hidden_size, 1, bias=False)
        sum_gradients(self.gate.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden) * self.gate(hidden).sigmoid()


class RmsNorm(nn.Module):
    """megatron-core's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        sum_gradients(self.weight)
        self._eps, self._zero_centred = eps, config.layernorm_zero_centered_gamma

    def forward(self, hidden: Tensor) -> Tensor:
        if self._zero_centred:  # In bf16, adding 1 would round most of the weight away.
            return F.rms_norm(hidden.float(), self.weight.shape, 1 + self.weight.float(), self._eps).to(hidden.dtype)
        return F.rms_norm(hidden, self.weight.shape, self.weight, self._eps)


def sum_gradients(parameter: Tensor) -> None:
    """For one that every tensor-parallel rank holds, and uses on only some of the tokens or heads."""
    vars(parameter)["sequence_parallel"] = True
