"""Qwen3.5's linear attention, a token at a time, for both engines' stand-ins. Each updates one sequence's state.

Shapes: T tokens, C channels, H heads, K and V a head's widths.
"""

import torch
import torch.nn.functional as F


def convolve(inputs, state, weight):
    """[T, C], after the [C, 3] inputs in `state`."""
    known = torch.cat([state.to(inputs.dtype), inputs.T], 1)
    state.copy_(known[:, -state.shape[1] :])
    return F.silu(F.conv1d(known, weight.view(len(known), 1, -1), groups=len(known))).T


def gates(a_log, a, b, dt_bias):
    return -a_log.float().exp() * F.softplus(a.float() + dt_bias), b.sigmoid()


def delta_rule(query, key, value, decay, beta, state):
    """[T, H, V], with a state of [H, V, K]."""
    query, key = (it * (it.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for it in (query, key))
    query, key = (it.repeat_interleave(value.shape[1] // it.shape[1], 1) for it in (query, key))
    outputs = []
    for q, k, v, g, b in zip(query, key, value, decay, beta, strict=True):
        state *= g.exp()[:, None, None]
        state += ((v - (state @ k[..., None])[..., 0]) * b[:, None])[..., None] * k[:, None]
        outputs.append((state @ q[..., None])[..., 0] / q.shape[-1] ** 0.5)
    return torch.stack(outputs)
