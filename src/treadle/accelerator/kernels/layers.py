"""Kernels for the inside of a layer: norms, the rotary embedding, gated activations and the experts' matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.accelerator.kernels import TILE, rows_per_program, tanh
from treadle.accelerator.layers import Norm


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
        x, weight, cos, sin, output, count, eps, offset, heads, width, rows, triton.next_power_of_2(width)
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


class ExpertRoutes(NamedTuple):
    order: Tensor  # [S] The pairs, sorted by expert.
    bounds: Tensor  # [E + 1] Where each expert's are in that order.

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "ExpertRoutes":
        ids, order = chosen.flatten().sort(stable=True)
        return cls(order, torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device)))


def grouped_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, routes: ExpertRoutes) -> Tensor:
    """[S, N], in the pairs' own order. `x` has a row for each token or for each pair, and `weight` is [E, K, N]."""
    pairs, (experts, inputs, outputs) = len(routes.order), weight.shape
    output = x.new_empty(pairs, outputs)
    rows = 16 if pairs <= 16 * experts else 64
    columns = 64
    # Each expert's last tile may be nearly empty.
    _multiply[triton.cdiv(outputs, columns), pairs // rows + min(experts, pairs)](
        *(x.contiguous(), weight, bias, *routes, output, *weight.stride(), pairs // len(x), experts, inputs, outputs),
        *(rows, columns, 128 // x.itemsize, triton.next_power_of_2(experts)),
        num_stages=4,
    )
    return output


@triton.jit
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    order: tl.tensor,
    bounds: tl.tensor,
    output: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    tile, each = tl.program_id(1), tl.arange(0, EXPERTS)
    tiles = (tl.load(bounds + each + 1, each < E, 0) - tl.load(bounds + each, each < E, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int64))
    if expert >= E:
        return
    places = tl.load(bounds + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    real = places < tl.load(bounds + expert + 1)
    pairs = tl.load(order + places, real, 0)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    product = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, K, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(x + pairs // PAIRS_A_ROW * K + inner[None, :], real[:, None] & (inner < K)[None, :], 0.0)
        at = expert * EXPERT_STRIDE + inner[:, None] * INPUT_STRIDE + columns * OUTPUT_STRIDE
        right = tl.load(weight + at, (inner < K)[:, None] & (columns < N), 0.0)
        product = tl.dot(left, right, product, input_precision="ieee")
    if bias is not None:
        product += tl.load(bias + expert * N + columns, columns < N, 0.0)
    tl.store(output + pairs * N + columns, product, real[:, None] & (columns < N))
