"""Tries each shortcut on a few tokens against the stock forward pass, and keeps those that give the same logits.

A wrong shortcut raises no error: a linear-attention layer, for one, runs straight across the samples of a pack.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class _Test:
    model: Any
    dtype: torch.dtype
    rows: Tensor
    stock: Tensor  # Their logits.
    recover: Callable[[], None]

    def policy(self, abilities: Abilities) -> Policy:
        return Policy(self.model, abilities, self.dtype)

    def agrees(self, abilities: Abilities, shortcut: Callable[[Policy], Tensor], stock: Tensor) -> bool:
        """`shortcut` gives hidden states."""
        policy, stock = self.policy(abilities), stock.flatten(0, -2)
        try:
            hidden = shortcut(policy).flatten(0, -2)
            error = (policy.head.logits(hidden) - stock).norm(dim=1) / stock.norm(dim=1)
        except Exception:  # A model that was not written for a shortcut can fail in any way.
            log.debug("A shortcut failed.", exc_info=True)
            self.recover()
            return False
        # In bf16, rounding alone can send a token to another expert, so the typical token decides.
        return bool(error.max() < 1e-4 if self.dtype == torch.float32 else error.median() < 0.05)


@torch.no_grad()
def probe(model: Any, dtype: torch.dtype, recover: Callable[[], None] = lambda: None) -> Abilities:
    """Leaves the model set to our attention function exactly when it is on the fast path.

    `recover` is called after a forward pass that raised, for a sharded model to drop what it had gathered.
    """
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    rows = torch.randint(vocabulary // 8, vocabulary // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    rows[:, :PREFIX] = rows[0, :PREFIX]
    rows = rows.to(model.device)
    test = _Test(model, dtype, rows, model(input_ids=rows, use_cache=False).logits.float(), recover)
    abilities = Abilities(head=_head_form(test))
    if abilities.head is None:
        log.warning(
            f"The head of {model.config.model_type} is unusual, so whole logits are held: expect more memory use."
        )
    stock_attention = model.config._attn_implementation
    plan = _WatchedPlan(model.device)
    obstacle = _declared_obstacle(model) or _observed_obstacle(test, abilities, plan)
    if obstacle is None:
        return replace(abilities, cache_shapes=tuple(plan.shapes))
    log.warning(f"{model.config.model_type} takes the plain path, which is correct but slower, because {obstacle}.")
    model.set_attn_implementation(stock_attention)
    return replace(abilities, stock_cache=test.agrees(abilities, lambda p: _decode(p, rows), test.stock[:, PREFIX:]))


def _head_form(test: _Test) -> tuple[float, float | None] | None:
    """Families name their scale differently, and disagree on whether it multiplies or divides."""
    if not isinstance(test.model.get_output_embeddings(), torch.nn.Linear):
        return None
    config = test.model.config.get_text_config(decoder=True)
    names = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")
    factors = [factor for name in names if (factor := getattr(config, name, None))]
    caps = [cap for name in ("final_logit_softcapping", "logits_soft_cap") if (cap := getattr(config, name, None))]
    for form in itertools.product([*factors, *(1 / factor for factor in factors), 1.0], [*caps, None]):
        if test.agrees(Abilities(head=form), lambda policy: policy.run(test.rows, use_cache=False)[0], test.stock):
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


def _observed_obstacle(test: _Test, abilities: Abilities, plan: _WatchedPlan) -> str | None:
    def pack(by_row: Tensor) -> Tensor:
        return torch.cat([by_row[0, :PREFIX], by_row[:, PREFIX:].flatten(0, 1)])

    tokens, positions = pack(test.rows), pack(torch.arange(LENGTH, device=test.rows.device).expand(ROWS, -1))
    test.model.set_attn_implementation(attention.NAME)
    if not test.agrees(abilities, lambda p: p.packed(tokens, positions, plan), pack(test.stock)) or not plan.shapes:
        return "packed samples do not give its stock logits"
    # A few tokens cannot show a long window, so see that it arrives.
    config, types = test.model.config.get_text_config(decoder=True), _layer_types(test.model)
    windowed = "sliding_attention" in types if types else getattr(config, "sliding_window", None)
    return "its sliding window is only in its mask" if windowed and not plan.windows else None


def _decode(policy: Policy, rows: Tensor) -> Tensor:
    """As the engine does on the plain path: the prefix once, its cache copied to every row, then token by token."""
    _, cache = policy.run(rows[:1, :PREFIX], use_cache=True)
    cache.reorder_cache(rows.new_zeros(ROWS))
    steps = [policy.run(rows[:, [at]], use_cache=True, cache=cache)[0] for at in range(PREFIX, LENGTH)]
    return torch.cat(steps, dim=1)
