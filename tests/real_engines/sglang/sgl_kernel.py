"""Stands in for SGLang's compiled kernels, which its wheel has only for GPUs. Any of them raises if it is called."""

import importlib.abc
import importlib.util
import itertools
import sys

import linear_attention
import torch

__path__ = []
_OPS = torch.library.Library("sgl_kernel", "FRAGMENT")


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *_, **__):
        raise NotImplementedError(f"sgl_kernel's {self._name} is not built for a CPU.")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(name)


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def exec_module(self, module):
        module.__getattr__ = __getattr__
        if module.__name__ == "sgl_kernel.mamba":
            module.causal_conv1d_fn_cpu, module.causal_conv1d_update_cpu = _convolve_prompts, _convolve_tokens
            module.chunk_gated_delta_rule_cpu = _delta_rule


def _hashes(seeds, positions, columns):
    """Seeded sampling needs a good hash of each (seed, position, column), and any will do."""
    rows = []
    for key in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(key) % 2**32)
        rows.append(torch.randint(2**32, (len(columns),), generator=generator))
    return torch.stack(rows).to(torch.uint32)


def _spans(slots, starts):
    return zip(slots.tolist(), itertools.starmap(slice, itertools.pairwise(starts.tolist())), strict=True)


def _convolve_prompts(inputs, weight, _, conv_states, has_initial_state, cache_indices, query_start_loc, **__):
    conv_states[cache_indices[~has_initial_state]] = 0
    spans = _spans(cache_indices, query_start_loc)
    return torch.cat([linear_attention.convolve(inputs.T[span], conv_states[slot], weight) for slot, span in spans]).T


def _convolve_tokens(inputs, states, weight, *_, conv_state_indices):
    rows = zip(inputs, conv_state_indices.tolist(), strict=True)
    return torch.cat([linear_attention.convolve(row[None], states[slot], weight) for row, slot in rows])


def _delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    outputs = [
        linear_attention.delta_rule(*(it[0, span] for it in (q, k, v, g, beta)), initial_state[slot])
        for slot, span in _spans(initial_state_indices, cu_seqlens)
    ]
    return torch.cat(outputs)[None], None, None


def _gates(*inputs):
    return [it[None] for it in linear_attention.gates(*inputs)]


def _delta_step(A_log, dt_bias, q, k, v, a, b, initial_state_source, **others):
    return _delta_rule(q, k, v, *_gates(A_log, a, b, dt_bias), initial_state_source, **others)[0]


def _split_projections(qkvz, ba, _, heads, __, width):
    return qkvz[:, : -heads * width], qkvz[:, -heads * width :].unflatten(1, (heads, width)), *ba.chunk(2, 1)


def _norm_with_gate(gated, keys, query_weight, key_weight, eps, width, heads):
    queries, gate = gated.unflatten(1, (heads, 2, width)).unbind(2)
    pairs = ((queries, query_weight), (keys.unflatten(1, (-1, width)), key_weight))
    return *(torch.rms_norm(it, [width], 1 + weight, eps).contiguous() for it, weight in pairs), gate.contiguous()


torch.ops.sgl_kernel.fused_gdn_gating_cpu = _gates
torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = _delta_step
torch.ops.sgl_kernel.fused_qkvzba_split_reshape_cat_contiguous_cpu = _split_projections
torch.ops.sgl_kernel.fused_qk_gemma_rmsnorm_with_gate_cpu = _norm_with_gate
torch.ops.sgl_kernel.fused_qk_gemma_rmsnorm_cpu = _Missing("fused_qk_gemma_rmsnorm_cpu")
torch.ops.sgl_kernel.fused_sigmoid_mul_cpu = lambda values, gate: values.mul_(gate.sigmoid())
sys.meta_path.append(_Submodules())
_OPS.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor columns) -> Tensor")
_OPS.impl("murmur_hash32_cpu", _hashes, "CPU")
