"""A causal language model as the engine and the trainer both use it, and the probe of which shortcuts it can take.

The probe tries each on a few tokens against the stock forward pass. A wrong shortcut raises no error: an
unknown recurrent layer, for one, runs straight across the samples of a packed batch.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.chat.images import FAMILIES
from treadle.compat.transformers import attention_implementation, gated_delta_layers, use_attention, vision_tower
from treadle.errors import InputError, summary
from treadle.images import ImageLayout
from treadle.model import attention
from treadle.model.attention import Layer, Plan, TreePlan
from treadle.model.head import Head
from treadle.model.linear_attention import follow_trees
from treadle.model.routing import Routing
from treadle.model.score_head import ScoreHead, has_score_layer
from treadle.model.vision import Vision
from treadle.records import Branch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SeenAttention:
    """What one layer gives the attention function."""

    heads: int  # Of queries.
    key: torch.Size  # Of one token.
    value: torch.Size
    layer: Layer


@dataclass(frozen=True)
class Capabilities:
    """Which shortcuts give this model's stock results. `probe` finds out."""

    head: tuple[float, float | None] | None = None  # The scale and soft cap of a head that is one linear layer.
    attention: tuple[SeenAttention, ...] = ()
    hybrid: bool = False  # It packs, and has linear attention, whose states the engine's own cache cannot hold.
    stock_cache: bool = False  # Unless it decodes packed: whether transformers' cache can serve a batch that changes.

    @property
    def packs(self) -> bool:
        """Whether the model is on the fast path, where tokens are mixed only as a pass's plan says."""
        return bool(self.attention)

    @property
    def decodes_packed(self) -> bool:
        return self.packs and not self.hybrid


class Policy(nn.Module):
    def __init__(self, model: Any, capabilities: Capabilities, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.capabilities = capabilities
        self.dtype = dtype  # Of the computation. A sharded model stores its parameters in another.
        self.routing: Routing | None = None  # Only for router replay.
        self.vision = Vision(model) if model.config.model_type in FAMILIES and vision_tower(model) else None

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def split(self) -> bool:
        """Whether it is sharded across ranks."""
        return any(hasattr(parameter, "device_mesh") for parameter in self.parameters())

    @property
    def head(self) -> Head:
        if has_score_layer(self.model):
            return ScoreHead(None, vector=self.model.score.weight)
        if self.capabilities.head is None:
            return Head(None)
        linear = self.model.get_output_embeddings()
        return Head(linear.weight, linear.bias, *self.capabilities.head)

    def packed(self, tokens: Tensor, positions: Tensor, plan: Plan, images: ImageLayout | None = None) -> Tensor:
        """The hidden states of a flat packed batch."""
        return self.run(tokens[None], images, position_ids=positions[None], use_cache=False, plan=plan)[0].squeeze(0)

    def run(self, tokens: Tensor, images: ImageLayout | None = None, **options: Any) -> tuple[Tensor, Any]:
        """The stock forward pass. Returns what it would have given its head, and its cache."""
        if images and not (self.vision and self.capabilities.packs):
            raise InputError(f"{self.model.name_or_path} reads no images{' on the plain path' * bool(self.vision)}.")
        with self.vision.showing(images) if self.vision else contextlib.nullcontext():
            return self._run(tokens, **options)

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if self.capabilities.head is None:
            output = self.model(input_ids=tokens, **options)
            return output.logits, output.get("cache")
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]  # The head then runs on no tokens.

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            output = self.model(input_ids=tokens, **options)
        return taken[0], output.get("cache")


ROWS, PREFIX, LENGTH = 3, 2, 8  # The test tokens: rows that start alike.


@dataclass(frozen=True)
class _Test:
    model: Any
    dtype: torch.dtype
    rows: Tensor
    stock: Tensor  # Their logits.
    recover: Callable[[], None]

    def policy(self, capabilities: Capabilities) -> Policy:
        return Policy(self.model, capabilities, self.dtype)

    def fault(self, capabilities: Capabilities, shortcut: Callable[[Policy], Tensor], stock: Tensor) -> str | None:
        """Why the hidden states that `shortcut` gives are wrong, as words that follow "because it". None if right."""
        policy, stock = self.policy(capabilities), stock.flatten(0, -2)
        try:
            hidden = shortcut(policy).flatten(0, -2)
            error = (policy.head.logits(hidden) - stock).norm(dim=1) / stock.norm(dim=1)
        except (torch.OutOfMemoryError, InputError):
            raise
        except Exception as problem:  # A model that was not written for a shortcut can fail in any way.
            log.debug("A shortcut failed.", exc_info=True)
            self.recover()
            return f"fails with {summary(problem)}"
        # In bf16, rounding alone can send a token to another expert, so the typical token decides.
        worst, limit = (error.max(), 1e-4) if self.dtype == torch.float32 else (error.median(), 0.05)
        return None if worst < limit else f"gives logits that are {worst:.2g} from the stock ones"


@torch.no_grad()
def probe(model: Any, dtype: torch.dtype, recover: Callable[[], None] = lambda: None) -> Capabilities:
    """Leaves the model set to our attention function exactly when it is on the fast path.

    `recover` is called after a forward pass that raised, for a sharded model to drop what it had gathered.
    """
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    rows = torch.randint(vocabulary // 8, vocabulary // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    rows[:, :PREFIX] = rows[0, :PREFIX]
    rows = rows.to(model.device)
    if scalar := has_score_layer(model):
        capabilities = Capabilities(head=(1.0, None))
        test = _Test(
            model, dtype, rows, Policy(model, capabilities, dtype).run(rows, use_cache=False)[0].float(), recover
        )
    else:
        test = _Test(model, dtype, rows, model(input_ids=rows, use_cache=False).logits.float(), recover)
        capabilities = Capabilities(head=_head_form(test))
    stock_attention = attention_implementation(model)
    plan = _WatchedPlan(model.device)
    linear = gated_delta_layers(model)
    follow_trees(linear)
    obstacle = _declared_obstacle(model) or _observed_obstacle(test, capabilities, plan)
    if obstacle is None:
        capabilities = replace(capabilities, attention=tuple(plan.seen), hybrid=bool(linear))
    else:
        kind = model.config.model_type
        log.warning(f"{kind} takes the plain path, which is correct but slower, because {obstacle}.")
        use_attention(model, stock_attention)
    if capabilities.decodes_packed or scalar:
        return capabilities
    if fault := test.fault(capabilities, lambda policy: _decode(policy, rows), test.stock[:, PREFIX:]):
        log.warning(f"{model.config.model_type} reads every token again for each new one, because its cache {fault}.")
    return replace(capabilities, stock_cache=not fault)


def _head_form(test: _Test) -> tuple[float, float | None] | None:
    """The head's scale and soft cap, found by trial: families name the scale differently, and some divide by it."""
    fault: str | None = "is not one linear layer"
    config = test.model.config.get_text_config(decoder=True)
    names = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")
    factors = [factor for name in names if (factor := getattr(config, name, None))]
    caps = [cap for name in ("final_logit_softcapping", "logits_soft_cap") if (cap := getattr(config, name, None))]
    forms = itertools.product([*factors, *(1 / factor for factor in factors), 1.0], [*caps, None])
    for form in forms if isinstance(test.model.get_output_embeddings(), torch.nn.Linear) else ():
        fault = test.fault(
            Capabilities(head=form), lambda policy: policy.run(test.rows, use_cache=False)[0], test.stock
        )
        if not fault:
            return form
    log.warning(
        f"For {test.model.config.model_type}, whole logits are held, because its head {fault}. That takes memory."
    )
    return None


def _layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())


def _declared_obstacle(model: Any) -> str | None:
    hybrid = bool(gated_delta_layers(model))
    known = {"full_attention", "linear_attention" if hybrid else "sliding_attention"}
    if unusual := set(_layer_types(model)) - known:
        return f"it has {min(unusual)} layers"
    return None if hybrid or model.is_backend_compatible() else "its attention cannot be replaced"


class _WatchedPlan(TreePlan):
    """The test rows as one tree. It notes what each layer asks for."""

    def __init__(self, device: torch.device) -> None:
        own = LENGTH - PREFIX
        paths = [np.r_[:PREFIX, PREFIX + row * own : PREFIX + (row + 1) * own] for row in range(ROWS)]
        super().__init__([Branch(PREFIX, np.arange(PREFIX)), *(Branch(own, path) for path in paths)], device)
        self.seen: list[SeenAttention] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.seen.append(SeenAttention(query.shape[1], key.shape[1:], value.shape[1:], layer))
        return super().attend(query, key, value, layer)


def _observed_obstacle(test: _Test, capabilities: Capabilities, plan: _WatchedPlan) -> str | None:
    def pack(by_row: Tensor) -> Tensor:
        return torch.cat([by_row[0, :PREFIX], by_row[:, PREFIX:].flatten(0, 1)])

    tokens = pack(test.rows)
    positions = pack(torch.arange(LENGTH, device=test.rows.device).expand(ROWS, -1))
    use_attention(test.model, attention.NAME)
    if fault := test.fault(capabilities, lambda policy: policy.packed(tokens, positions, plan), pack(test.stock)):
        return f"a pack of samples {fault}"
    if not plan.seen:
        return "it never calls the attention function"
    # A few tokens cannot show a long window, so see that it arrives.
    config = test.model.config.get_text_config(decoder=True)
    types = _layer_types(test.model)
    windowed = "sliding_attention" in types if types else getattr(config, "sliding_window", None)
    if windowed and not any(it.layer.window for it in plan.seen):
        return "its sliding window is only in its mask"
    return None


def _decode(policy: Policy, rows: Tensor) -> Tensor:
    """As the engine does on the plain path: the prefix once, its cache copied to every row, then token by token."""
    _, cache = policy.run(rows[:1, :PREFIX], use_cache=True)
    cache.reorder_cache(rows.new_zeros(ROWS))
    steps = [policy.run(rows[:, [at]], use_cache=True, cache=cache)[0] for at in range(PREFIX, LENGTH)]
    return torch.cat(steps, dim=1)
