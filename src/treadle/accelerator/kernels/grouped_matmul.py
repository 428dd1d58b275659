"""Every expert's matmul in one launch, which reads the weights of chosen experts alone and never waits for the host.

A pair is a token and one of its experts. Shapes: S pairs, E experts, K inputs, N outputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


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
