"""Fused log-softmax and entropy over a slice of the vocabulary: one kernel forward, and one backward.

The kernels read the matmul's own result, so no logits exist in fp32. Shapes: P tokens, C ids in the slice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.accelerator.kernels import tanh
from treadle.compat.triton import steps

ROWS, COLUMNS = 4, 1024


class Form(NamedTuple):
    """logits = softcap(scale x (product + bias)) / temperature."""

    bias: Tensor | None  # [C]
    scale: float
    softcap: float | None
    temperature: float


def moments(product: Tensor, targets: Tensor, form: Form) -> Tensor:
    """[3, P] The log-sum-exp, the mean logit under the softmax, and the target's logit, or 0 for one outside 0 to C."""
    count, width = product.shape
    output = product.new_empty(3, count, dtype=torch.float32)
    _moments[(triton.cdiv(count, ROWS),)](product, targets, output, count, width, *form, ROWS, COLUMNS)
    return output


def to_gradient(product: Tensor, targets: Tensor, form: Form, given: Tensor) -> Tensor:
    """Overwrites the product with its gradient.

    `given` is [4, P]: the normaliser and the entropy, then the gradients of the target's log-probability and of the
    entropy, both times scale over temperature.
    """
    count, width = product.shape
    grid = triton.cdiv(count, ROWS), triton.cdiv(width, COLUMNS)
    _gradient[grid](product, targets, given, count, width, *form, ROWS, COLUMNS)
    return product


@triton.jit
def _logits(
    product: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
) -> tl.tensor:
    """At a temperature of 1."""
    logits = tl.load(product + rows[:, None] * width + columns, (rows < count)[:, None] & (columns < width), 0.0)
    logits = logits.to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + columns, columns < width, 0.0)
    logits *= scale
    if softcap is not None:
        logits = softcap * tanh(logits / softcap)
    return logits


@triton.jit(do_not_specialize=["count"])
def _moments(
    product: tl.tensor,
    targets: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    temperature: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target = tl.load(targets + rows, rows < count, -1)[:, None]
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 0, tl.float32)
    spread, chosen = tl.full([ROWS], 0, tl.float32), tl.full([ROWS], 0, tl.float32)
    for start in steps(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        logits = _logits(product, rows, columns, count, width, bias, scale, softcap) / temperature
        chosen += tl.sum(tl.where((columns == target) & (columns < width), logits, 0.0), 1)
        new_peak = tl.maximum(peak, tl.max(tl.where(columns < width, logits, -1e30), 1))
        below = tl.where(columns < width, logits - new_peak[:, None], -1e30)
        masses = tl.exp(below)
        rescale = tl.exp(peak - new_peak)
        # The sum of mass x (logit - peak). Kept about the peak, it loses no digits to large logits.
        spread = rescale * (spread + total * (peak - new_peak)) + tl.sum(masses * below, 1)
        total = rescale * total + tl.sum(masses, 1)
        peak = new_peak
    tl.store(output + rows, peak + tl.log(total), rows < count)
    tl.store(output + count + rows, peak + spread / total, rows < count)
    tl.store(output + 2 * count + rows, chosen, rows < count)


@triton.jit(do_not_specialize=["count"])
def _gradient(
    product: tl.tensor,
    targets: tl.tensor,
    given: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    temperature: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = rows < count
    normaliser, entropy = tl.load(given + rows, real, 0.0), tl.load(given + count + rows, real, 0.0)
    grad_logprob, grad_entropy = (
        tl.load(given + 2 * count + rows, real, 0.0),
        tl.load(given + 3 * count + rows, real, 0.0),
    )
    logits = _logits(product, rows, columns, count, width, bias, scale, softcap)
    logprobs = tl.where(columns < width, logits / temperature - normaliser[:, None], 0.0)
    own = tl.where(columns == tl.load(targets + rows, real, -1)[:, None], grad_logprob[:, None], 0.0)
    gradient = own - tl.exp(logprobs) * (grad_logprob[:, None] + grad_entropy[:, None] * (logprobs + entropy[:, None]))
    if softcap is not None:
        gradient *= 1 - (logits / softcap) * (logits / softcap)
    tl.store(product + rows[:, None] * width + columns, gradient, real[:, None] & (columns < width))
