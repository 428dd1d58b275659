"""Fused forms in the place of a model's norms, rotary embedding, activations and experts, for the length of a pass.

A decoding pass moves few activations, so it pays for each launch: Triton's kernels cut a Qwen3 layer's to about a
third. A CPU has forms in plain torch, which can train too. The modules stay transformers' own, and outside `in_use`
are unchanged. Each kind is first compared with what it replaces.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.accelerator import layers as cpu_layers
from treadle.accelerator.choice import Results, noise, trusted
from treadle.accelerator.layers import Norm
from treadle.accelerator.matmul import linears
from treadle.compat.torch import is_wrapped, replacing_forwards
from treadle.compat.transformers import apply_gate, are_gated_experts
from treadle.model.attention import Layer, Plan
from treadle.model.policy import Policy

# The families whose attention is Llama's, but for norms of the heads. Each has what its norms add to their weights.
FAMILIES = dict.fromkeys(("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe"), 0.0)
FAMILIES |= {"Granite": 0.0, "GraniteMoe": 0.0, "Gemma2": 1.0, "Gemma3": 1.0}
_IS_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True}
_TRIAL_TOKENS = 5
Replacements = list[tuple[Any, Callable[..., Any]]]  # Each is a module and its fused forward.


class Fusion:
    def __init__(self, policy: Policy, triton: bool = False) -> None:
        self._like = policy.model.get_input_embeddings().weight
        self._forwards: Replacements = []
        if policy.split:  # Tensor parallelism has wrapped those modules, and their weights are sharded.
            return
        if triton:
            from treadle.accelerator.kernels import layers
        elif policy.device.type == "cpu":
            layers = cpu_layers  # type: ignore[misc]
        else:
            return
        modules = [it for it in policy.modules() if not is_wrapped(it)]
        attentions, seen = _of_kind(modules, "Attention"), policy.capabilities.attention
        layered = zip(attentions, seen, strict=True) if len(attentions) == len(seen) else ()
        mlps = [it for it in _of_kind(modules, "MLP") if type(getattr(it, "act_fn", None)).__name__ in _IS_GELU]
        norms, experts = _of_kind(modules, "RMSNorm"), [it for it in modules if triton and are_gated_experts(it)]
        kinds: dict[str, tuple[Replacements, Callable[..., Tensor]]] = {
            "the fused norm": ([(it, partial(layers.rms_norm, norm=_norm(it))) for it in norms], self._try_norm),
            "the fused activation": ([(it, _mlp(layers, it)) for it in mlps], self._try_mlp),
            "the fused rotary embedding": (
                [(it, _attention(layers, it, its.layer)) for it, its in layered],
                self._try_attention,
            ),
            "the experts' grouped matmul": ([(it, partial(_experts, layers, it)) for it in experts], self._try_experts),
        }
        table = policy.model.get_input_embeddings()
        if not triton and type(table) is nn.Embedding and not is_wrapped(table):
            self._forwards.append(
                (table, partial(cpu_layers.embedding, weight=table.weight, padding=table.padding_idx))
            )
        for name, (replacements, run) in kinds.items():
            if replacements and trusted(name, policy.dtype, partial(_compared, replacements, run)):
                self._forwards += replacements

    def in_use(self) -> AbstractContextManager[None]:
        return replacing_forwards(self._forwards)

    def _noise(self, *shape: int) -> Tensor:
        return noise(*shape, like=self._like)

    def _try_norm(self, module: Any, forward: Callable[..., Tensor]) -> Tensor:
        return forward(self._noise(_TRIAL_TOKENS, len(module.weight)))

    def _try_mlp(self, module: Any, forward: Callable[..., Tensor]) -> Tensor:
        return forward(self._noise(_TRIAL_TOKENS, module.gate_proj.in_features))

    def _try_attention(self, module: Any, forward: Callable[..., Any]) -> Tensor:
        hidden = self._noise(1, _TRIAL_TOKENS, module.q_proj.in_features)
        angles = self._noise(1, _TRIAL_TOKENS, module.head_dim)
        return forward(hidden, position_embeddings=(angles.cos(), angles.sin()), attention_mask=None, plan=_Mixing())[0]

    def _try_experts(self, module: Any, forward: Callable[..., Tensor]) -> Tensor:
        width = module.down_proj.shape[2 if module.is_transposed else 1]
        weights, chosen = self._noise(_TRIAL_TOKENS, len(module.down_proj)).topk(2)
        return forward(self._noise(_TRIAL_TOKENS, width), chosen, weights)


class _Mixing:
    """Stands in for attention in a self-check: its result shows any error in the queries, keys or values."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return query + (key + value).repeat(1, query.shape[1] // key.shape[1], 1)


@torch.no_grad()
def _compared(replacements: Replacements, run: Callable[..., Tensor]) -> tuple[Results, Results]:
    fused = [run(module, forward) for module, forward in replacements]
    return fused, [run(module, module.forward) for module, _ in replacements]


def _of_kind(modules: Sequence[Any], kind: str) -> list[Any]:
    return [module for module in modules if type(module).__name__ in {family + kind for family in FAMILIES}]


def _norm(module: Any) -> Norm:
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return Norm(module.weight, eps, FAMILIES[type(module).__name__.removesuffix("RMSNorm")])


# Each of these looks up its module's parts once: on a CPU, Python is up to half of a decoding pass.


def _mlp(layers: Any, module: Any) -> Callable[..., Tensor]:
    gelu = _IS_GELU[type(module.act_fn).__name__]
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    return lambda hidden: linears(layers.gated(*linears(hidden, gate, up), gelu), down)[0]


def _attention(layers: Any, module: Any, layer: Layer) -> Callable[..., tuple[Tensor, None]]:
    inward, outward, width = (module.q_proj, module.k_proj, module.v_proj), module.o_proj, module.head_dim
    query_norm, key_norm = (_norm(module.q_norm), _norm(module.k_norm)) if hasattr(module, "q_norm") else (None, None)

    def forward(
        hidden_states: Tensor, position_embeddings: Sequence[Tensor], plan: Plan, **_: Any
    ) -> tuple[Tensor, None]:
        tokens = hidden_states.shape[1]
        cos, sin = (angles[0] for angles in position_embeddings)
        query, key, value = (it.view(tokens, -1, width) for it in linears(hidden_states, *inward))
        query, key = layers.rotary(query, cos, sin, query_norm), layers.rotary(key, cos, sin, key_norm)
        return linears(plan.attend(query, key, value, layer).reshape(1, tokens, -1), outward)[0], None

    return forward


def _experts(layers: Any, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routes = layers.ExpertRoutes.of(top_k_index, len(module.down_proj))

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return layers.grouped_matmul(x, weight if module.is_transposed else weight.mT, bias, routes)

    by_pair = project(apply_gate(module, project(hidden_states, "gate_up_proj")), "down_proj")
    return (by_pair.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
