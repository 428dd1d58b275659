"""Tries each shortcut on a few tokens against the stock forward pass, and keeps those that give the same logits.

A wrong shortcut raises no error: a linear-attention layer, for one, runs straight across the samples of a pack.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.model import attention
from treadle.model.attention import Layer, TreePlan
from treadle.model.policy import Abilities, Policy
from treadle.records import Branch

log = logging.getLogger(__name__)

ROWS, PREFIX, LENGTH = 3, 2, 8  # The test tokens: rows that start alike.


@torch.no_grad()
def probe(model: Any) -> Abilities:
    """Leaves the model set to our attention function exactly when it is on the fast path."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    rows = torch.randint(vocabulary // 8, vocabulary // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    rows[:, :PREFIX] = rows[0, :PREFIX]
    rows = rows.to(model.device)
    stock = model(input_ids=rows, use_cache=False).logits.float()
    abilities = Abilities(head=_head_form(model, rows, stock))
    if abilities.head is None:
        log.warning(f"The head of {type(model).__name__} is unusual, so whole logits are held: expect more memory use.")
    stock_attention = model.config._attn_implementation
    plan = _WatchedPlan(model.device)
    obstacle = _declared_obstacle(model) or _observed_obstacle(Policy(model, abilities), rows, stock, plan)
    if obstacle is None:
        return replace(abilities, cache_shapes=tuple(plan.shapes))
    log.warning(f"{type(model).__name__} takes the plain path, which is correct but slower, because {obstacle}.")
    model.set_attn_implementation(stock_attention)
    policy = Policy(model, abilities)
    return replace(abilities, stock_cache=_agrees(policy, lambda: _decode(policy, rows), stock[:, PREFIX:]))


def _head_form(model: Any, rows: Tensor, stock: Tensor) -> tuple[float, float | None] | None:
    """Families name their scale differently, and disagree on whether it multiplies or divides."""
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        return None
    config = model.config.get_text_config(decoder=True)
    names = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")
    factors = [factor for name in names if (factor := getattr(config, name, None))]
    caps = [cap for name in ("final_logit_softcapping", "logits_soft_cap") if (cap := getattr(config, name, None))]
    for form in itertools.product([*factors, *(1 / factor for factor in factors), 1.0], [*caps, None]):
        policy = Policy(model, Abilities(head=form))
        if _agrees(policy, lambda policy=policy: policy.run(rows, use_cache=False)[0], stock):  # type: ignore[misc]
            return form
    return None


def _layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())


def _declared_obstacle(model: Any) -> str | None:
    if unusual := set(_layer_types(model)) - {"full_attention", "sliding_attention"}:
        return f"it has {min(unusual)} layers"
    return None if model.is_backend_compatible() else "its attention cannot be replaced"


class _WatchedPlan(TreePlan):
    """The test rows as one tree. It notes what each layer asks for."""

    def __init__(self, device: torch.device) -> None:
        own = LENGTH - PREFIX
        paths = [np.r_[:PREFIX, PREFIX + row * own : PREFIX + (row + 1) * own] for row in range(ROWS)]
        super().__init__([Branch(PREFIX, np.arange(PREFIX)), *(Branch(own, path) for path in paths)], device)
        self.shapes: list[tuple[torch.Size, torch.Size]] = []
        self.windows = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.shapes.append((key.shape[1:], value.shape[1:]))
        self.windows += layer.window is not None
        return super().attend(query, key, value, layer)


def _observed_obstacle(policy: Policy, rows: Tensor, stock: Tensor, plan: _WatchedPlan) -> str | None:
    def pack(by_row: Tensor) -> Tensor:
        return torch.cat([by_row[0, :PREFIX], by_row[:, PREFIX:].flatten(0, 1)])

    positions = torch.arange(LENGTH, device=rows.device).expand(ROWS, -1)
    policy.model.set_attn_implementation(attention.NAME)
    if not _agrees(policy, lambda: policy.packed(pack(rows), pack(positions), plan), pack(stock)) or not plan.shapes:
        return "packed samples do not give its stock logits"
    # A few tokens cannot show a long window, so see that it arrives.
    config, types = policy.model.config.get_text_config(decoder=True), _layer_types(policy.model)
    windowed = "sliding_attention" in types if types else getattr(config, "sliding_window", None)
    return "its sliding window is only in its mask" if windowed and not plan.windows else None


def _decode(policy: Policy, rows: Tensor) -> Tensor:
    """As the engine does on the plain path: the prefix once, its cache copied to every row, then token by token."""
    _, cache = policy.run(rows[:1, :PREFIX], use_cache=True)
    cache.reorder_cache(rows.new_zeros(ROWS))
    steps = [policy.run(rows[:, [at]], use_cache=True, cache=cache)[0] for at in range(PREFIX, LENGTH)]
    return torch.cat(steps, dim=1)


def _agrees(policy: Policy, hidden: Callable[[], Tensor], stock: Tensor) -> bool:
    stock = stock.flatten(0, -2)
    try:
        error = (policy.head.logits(hidden().flatten(0, -2)) - stock).norm(dim=1) / stock.norm(dim=1)
    except Exception:  # A model that was not written for a shortcut can fail in any way.
        log.debug("A shortcut failed.", exc_info=True)
        return False
    # In bf16, rounding alone can send a token to another expert, so the typical token decides.
    return bool(error.max() < 1e-4 if policy.model.dtype == torch.float32 else error.median() < 0.05)
