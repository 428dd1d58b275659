"""The one attention function. It sees a flat packed batch, and a plan that says which keys each query sees.

Shapes: T tokens in the packed batch, H query heads, G heads of keys and values, D their width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from treadle.accelerator import attention as kernels
from treadle.accelerator.repeatable import Gather
from treadle.accelerator.transfers import upload
from treadle.images import ImageLayout
from treadle.records import Branch

NAME = "treadle"
QUERY_BLOCK = 256  # A long branch attends in blocks, so that its mask grows with its length and not with the square.
FEW_QUERIES = 16


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None  # In positions, the token's own among them.
    softcap: float | None = None
    sinks: Tensor | None = None  # [H] Logits that take a share of the attention and add nothing.

    @property
    def fusable(self) -> bool:
        return self.softcap is None and self.sinks is None


class Plan(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """[T, H, D] queries and [T, G, D] keys and values give [T, H, D]."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    plan: Plan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    assert attention_mask is None, "The model builds a mask of its own."
    if plan is None:  # A hybrid model decodes from the stock cache: whole prompts, or one token for each row.
        return AttentionInterface()["sdpa"](module, query, key, value, None, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(scale, options.get("sliding_window") or None, options.get("softcap"), options.get("s_aux"))
    query, key, value = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    return plan.attend(query, key, value, layer).unsqueeze(0), None


AttentionInterface.register(NAME, torch.compiler.disable(_attention))  # A plan differs in every pass.


class TreePlan:
    """Each branch attends to the keys on its path: the cost is a sum over branches, not quadratic in the batch."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, images: ImageLayout | None = None) -> None:
        self.branches = branches
        self._blocks = images.blocks() if images else []
        self._queries = [branch.length for branch in branches]
        self._keys = [len(branch.path) for branch in branches]
        self._on_paths = Gather(np.concatenate([branch.path for branch in branches]), device)
        self._offsets = (_offsets(self._queries, device), _offsets(self._keys, device))
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        key, value = self._on_paths(key), self._on_paths(value)
        output = self._causal(query, key, value, layer)
        if not self._blocks:
            return output
        pieces, done = [], 0
        for block in self._blocks:
            pieces += [output[done : block.start], self._bidirectional(block, query, key, value, layer)]
            done = block.stop
        return torch.cat([*pieces, output[done:]])

    def _bidirectional(self, block: range, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """For the tokens of one image, which see their branch's path as far as the last of them."""
        query_ends, key_ends = np.cumsum(self._queries), np.cumsum(self._keys)
        branch = query_ends.searchsorted(block.stop)
        keys = slice(key_ends[branch] - self._keys[branch], key_ends[branch] - query_ends[branch] + block.stop)
        positions = torch.arange(keys.stop - keys.start, device=query.device)
        distance = positions[-len(block) :, None] - positions
        mask = additive_mask(torch.ones_like(distance, dtype=torch.bool), distance, layer.window, query.dtype)
        return attend(query[None, block.start : block.stop], key[None, keys], value[None, keys], mask, layer)[0]

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        if layer.fusable and kernels.has_ragged_attention(query, value):
            longest = (max(self._queries), max(self._keys))
            return kernels.ragged_attention(query, key, value, self._offsets, longest, layer.scale, layer.window)
        mask = self._mask(layer.window, query)
        outputs = []
        branches = zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True)
        for queries, keys, values in branches:
            end = len(keys) - len(queries)
            for block in queries.split(QUERY_BLOCK):
                start = max(0, end + 1 - layer.window) if layer.window else 0
                end += len(block)
                corner = mask[-len(block) :, start - end :]
                outputs.append(attend(block[None], keys[None, start:end], values[None, start:end], corner, layer))
        return torch.cat(outputs, dim=1).squeeze(0)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Causal, with the last query at the last key. Every block's mask is a bottom right corner of this one."""
        if window not in self._masks:
            keys = torch.arange(max(self._keys), device=like.device)
            distance = keys[-min(max(self._queries), QUERY_BLOCK) :, None] - keys
            self._masks[window] = additive_mask(distance >= 0, distance, window, like.dtype)
        return self._masks[window]


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return upload(np.cumsum([0, *lengths], dtype=np.int32), device)


def additive_mask(visible: Tensor, distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 where a key is visible and inside the window, and minus infinity elsewhere."""
    visible = visible if window is None else visible & (distance < window)
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """Rows of [Q, H, D] queries over rows of [K, G, D] keys and values. The mask is [Q, K] or [rows, 1, Q, K].

    A mask that serves many layers may have its Q rows repeated H / G times already.
    """
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    rows, heads, queries, _ = query.shape
    repeats = heads // key.shape[1]
    if not layer.fusable:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        output = _unfused(query, key, value, mask[..., :queries, :], layer)
    elif queries <= FEW_QUERIES:
        # Heads that share their keys pose as more queries, so that the keys are read once.
        folded = query.reshape(rows, key.shape[1], repeats * queries, -1)
        mask = mask.tile(repeats, 1) if mask.shape[-2] == queries else mask
        output = kernels.fused_attention(folded, key, value, mask, layer.scale).reshape(rows, heads, queries, -1)
    else:
        output = kernels.fused_attention(query, key, value, mask[..., :queries, :], layer.scale)
    return output.transpose(1, 2)


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    logits = (query @ key.mT).float() * layer.scale
    if layer.softcap is not None:
        logits = layer.softcap * torch.tanh(logits / layer.softcap)
    logits = logits + mask
    if layer.sinks is not None:
        logits = torch.cat([logits, layer.sinks.float().view(-1, 1, 1).expand(*logits.shape[:-1], 1)], dim=-1)
    return logits.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
