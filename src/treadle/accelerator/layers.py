"""Embeddings, norms, RoPE and gated activations for a CPU. `kernels/layers.py` has the last three for a GPU.

Each operation of torch is a trip through memory. These take about half as many as transformers' own modules, most of
all in the backward pass, and keep fewer activations.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """x / rms(x) * (offset + weight), over the last dimension."""

    weight: Tensor
    eps: float
    offset: float


def embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """The row of `padding` gets no gradient."""
    if torch.is_grad_enabled() and weight.is_leaf and weight.grad is not None:
        return _Embedding.apply(ids, weight, padding)
    return F.embedding(ids, weight, padding)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    if x.dtype != torch.float32:
        return rms_norm(x.float(), norm._replace(weight=norm.weight.float())).to(x.dtype)
    weight = norm.weight + norm.offset if norm.offset else norm.weight
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, norm.eps)
    return (x * _inverse_rms(x, norm.eps)).mul_(weight)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None = None) -> Tensor:
    """[tokens, heads, width], by [tokens, width] angles, after a norm of each head. Halves pair up, as in Llama."""
    first_sin, second_sin = sin[:, None].chunk(2, -1)
    rotate = _Rotary.apply if torch.is_grad_enabled() else _rotated
    return rotate(rms_norm(x, norm) if norm else x, cos[:, None], first_sin, second_sin)


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """activation(gate) * up, with SiLU or the tanh form of GELU."""
    activated = F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)
    return activated * up if torch.is_grad_enabled() else activated.mul_(up)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)


class _Embedding(torch.autograd.Function):
    """Adds to the gradient of earlier micro-batches, where torch would make one as large as the whole table."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.total, ctx.padding = ids.flatten(), weight.grad, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        rows = grad.flatten(0, -2)
        if ctx.padding is not None:
            rows = rows.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        ctx.total.index_add_(0, ctx.ids, rows)
        return None, None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        products = grad * x
        grad_weight = inverse.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None] * inverse.square() / x.shape[-1]
        return torch.mul(grad, weight, out=products).addcmul_(x, along_x, value=-1).mul_(inverse), grad_weight, None


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int = 1) -> Tensor:
    output = x * cos
    (first, second), (into_first, into_second) = x.chunk(2, -1), output.chunk(2, -1)
    into_first.addcmul_(second, first_sin, value=-sign)
    into_second.addcmul_(first, second_sin, value=sign)
    return output


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, first_sin, second_sin)
        return _rotated(x, cos, first_sin, second_sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, first_sin, second_sin = ctx.saved_tensors
        return _rotated(grad, cos, second_sin, first_sin, sign=-1), None, None, None
