"""The loss of each token. Averaging is not done here: see `Batch`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.config.schema import AlgorithmConfig
from treadle.records import Scores

MAX_LOG_RATIO = 20


def clip(ratio: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def k3(logprob: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative."""
    difference = (logprob - reference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return torch.expm1(-difference) + difference


@dataclass(frozen=True)
class PolicyLoss:
    """Reads the columns `advantage`, `old` after a step's first update, and `reference` when there is a KL term."""

    config: AlgorithmConfig

    def __call__(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        old = columns.get("old", scores.logprob.detach())
        ratio = (scores.logprob - old).clamp(max=MAX_LOG_RATIO).exp()
        loss = clip(ratio, columns["advantage"], self.config.clip_low, self.config.clip_high)
        return loss + self.config.kl * k3(scores.logprob, columns["reference"]) if self.config.kl else loss
