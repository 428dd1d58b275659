"""The attention kernels that torch offers, and when each applies."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from treadle.accelerator.repeatable import insist
from treadle.compat.torch import grouped_queries

GROUPED_QUERIES = grouped_queries(varlen_attn)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """[batch, heads, tokens, width] throughout, with perhaps fewer heads of keys, and an additive mask."""
    if not query.is_cpu:
        repeats = query.shape[1] // key.shape[1]  # CUDA's fused kernels take a mask or shared heads, but not both.
        key, value = (it.repeat_interleave(repeats, dim=1) if repeats > 1 else it for it in (key, value))
        return insist(F.scaled_dot_product_attention(query, key, value, _aligned(mask), scale=scale))
    if query.itemsize == 2:  # There, the 16-bit kernel's backward pass takes twice as long.
        return fused_attention(query.float(), key.float(), value.float(), mask.float(), scale).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def _aligned(mask: Tensor) -> Tensor:
    """The memory-efficient kernel needs every row to start at an aligned address, which a sliced mask's do not."""
    keys = mask.shape[-1]
    return mask.new_empty(*mask.shape[:-1], keys + -keys % 16)[..., :keys].copy_(mask)


def has_ragged_attention(query: Tensor, value: Tensor) -> bool:
    """Whether FlashAttention's variable-length kernel takes these tensors."""
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.itemsize == 2
        and width == value.shape[-1] <= 256
        and width % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    window: int | None,
) -> Tensor:
    """Many sequences in one call, as [tokens, heads, width]. Each one's last query is aligned with its last key."""
    reach = (-1 if window is None else window - 1, 0)
    output = varlen_attn(query, key, value, *offsets, *longest, scale=scale, window_size=reach, **GROUPED_QUERIES)
    assert isinstance(output, Tensor)
    return insist(output)
