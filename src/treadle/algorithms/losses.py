"""The per-token terms of the policy loss. Averaging is not done here: see `Batch`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.config.algorithm import AlgorithmConfig

MAX_LOG_RATIO = 20


def over_turn(values: Tensor, turn: Tensor, mean: bool) -> Tensor:
    """For each token, the sum or the mean of the values of its turn."""
    # Each turn gets the index of its first token in sorted order. Counting the turns would synchronise with the GPU.
    ordered = turn.sort().values
    index = torch.searchsorted(ordered, turn)
    sums = torch.zeros_like(values).index_add(0, index, values)[index]
    return sums / (torch.searchsorted(ordered, turn, right=True) - index) if mean else sums


def ratio(logprob: Tensor, old: Tensor, turn: Tensor, options: AlgorithmConfig) -> Tensor:
    log_ratio = over_turn(logprob - old, turn, mean=True) if options.loss == "gspo" else logprob - old
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def surrogate(ratio: Tensor, logprob: Tensor, advantage: Tensor, options: AlgorithmConfig) -> Tensor:
    if options.loss == "cispo":
        return -ratio.detach().clamp(max=options.cap) * advantage * logprob
    if options.loss == "sapo":
        tau = torch.where(advantage > 0, options.tau_positive, options.tau_negative)
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    return -advantage * clipped(ratio, advantage, options)


def clipped(ratio: Tensor, advantage: Tensor, options: AlgorithmConfig) -> Tensor:
    """PPO's minimum, by cases: a ratio is clipped only on the side that the advantage pushes it towards."""
    gaining = ratio.clamp(max=1 + options.clip_high)
    losing = ratio.clamp(1 - options.clip_low, options.dual_clip)
    return torch.where(advantage > 0, gaining, losing)


def policy_gradient(
    logprob: Tensor, advantage: Tensor, columns: Mapping[str, Tensor], correcting: str, options: AlgorithmConfig
) -> Tensor:
    """The surrogate, with the correction that `correcting` names on tokens that an engine sampled."""
    old, turn = columns["old"], columns["turn"]
    loss = surrogate(ratio(logprob, old, turn, options), logprob, advantage, options)
    if correcting == "none" or "sampled" not in columns:
        return loss
    return loss * correction(old, columns["sampled"], turn, correcting, options)


def correction(old: Tensor, sampled: Tensor, turn: Tensor, kind: str, options: AlgorithmConfig) -> Tensor:
    """Importance weights for the mismatch between the engine's policy, which sampled, and the trainer's."""
    log_ratio = old - sampled
    if options.correction_level != "token":
        log_ratio = over_turn(log_ratio, turn, mean=options.correction_level == "geometric")
    weight, cap = log_ratio.exp(), options.correction_cap
    return weight.clamp(max=cap) if kind == "truncate" else torch.where(weight <= cap, weight, 0)


def kl(logprob: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """An estimate of KL(policy || reference)."""
    difference = (logprob - reference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if estimator == "k1":
        return difference
    return difference.square() / 2 if estimator == "k2" else torch.expm1(-difference) + difference
