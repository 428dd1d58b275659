"""A layer's small operations, each as one kernel in place of several. None has a backward pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.accelerator.kernels import TILE, rows_per_program, tanh


class Norm(NamedTuple):
    """x / rms(x) * (offset + weight), over the last dimension."""

    weight: Tensor
    eps: float
    offset: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return _normed_and_rotated(x, norm, None, None, 1)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None = None) -> Tensor:
    """[tokens, heads, width], by [tokens, width] angles, after a norm of each head. Halves pair up, as in Llama."""
    return _normed_and_rotated(x, norm, cos.contiguous(), sin.contiguous(), x.shape[1])


def _normed_and_rotated(x: Tensor, norm: Norm | None, cos: Tensor | None, sin: Tensor | None, heads: int) -> Tensor:
    x = x.contiguous()
    output = torch.empty_like(x)
    width = x.shape[-1]
    count, rows = x.numel() // width, rows_per_program(width)
    weight, eps, offset = norm or (None, 0.0, 0.0)
    _norm_and_rotate[(triton.cdiv(count, rows),)](
        x, weight, cos, sin, output, count, eps, offset, heads, width, rows, triton.next_power_of_2(width), num_warps=8
    )
    return output


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """activation(gate) * up, with SiLU or the tanh form of GELU."""
    gate = gate.contiguous()
    output = torch.empty_like(gate)
    _gate[(triton.cdiv(gate.numel(), TILE),)](gate, up.contiguous(), output, gate.numel(), gelu, TILE)
    return output


@triton.jit(do_not_specialize=["count"])
def _norm_and_rotate(
    x: tl.tensor,
    weight: tl.tensor | None,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    output: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
        values *= inverse * (offset + tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32))
    if cos is not None:
        across, angle = (columns + WIDTH // 2) % WIDTH, rows // HEADS * WIDTH + columns
        partners = tl.load(x + rows * WIDTH + across, inside, 0.0).to(tl.float32)
        if weight is not None:
            partners *= inverse * (offset + tl.load(weight + across).to(tl.float32))
        partners = tl.where(columns < WIDTH // 2, -partners, partners)
        values = values * tl.load(cos + angle, inside, 0.0) + partners * tl.load(sin + angle, inside, 0.0)
    tl.store(output + rows * WIDTH + columns, values, inside)


@triton.jit
def _gate(
    gate: tl.tensor, up: tl.tensor, output: tl.tensor, count: tl.tensor, GELU: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x = tl.load(gate + at, at < count, 0.0).to(tl.float32)
    opening = 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)) if GELU else tl.sigmoid(x)
    tl.store(output + at, x * opening * tl.load(up + at, at < count, 0.0), at < count)
