"""Log-probabilities from a model in this process, in micro-batches."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.packing import pack
from treadle.model.policy import Policy
from treadle.records import Forest, Scores, Turn


class TorchScorer:
    def __init__(self, policy: Policy, temperature: float, budget: int) -> None:
        self.policy = policy
        self.temperature = temperature
        self.budget = budget

    def forests(self, turns: Sequence[Turn]) -> list[Forest]:
        return pack(turns, self.budget, share=self.policy.abilities.packs)

    @torch.no_grad()
    def score(self, turns: Sequence[Turn]) -> Scores[NDArray[np.float32]]:
        forests = self.forests(turns)
        return in_order(forests, [self.policy(forest, self.temperature) for forest in forests])


def in_order(forests: Sequence[Forest], scores: Sequence[Scores[Tensor]]) -> Scores[NDArray[np.float32]]:
    """The scores of all of a batch's forests, put back in the batch's order."""
    logprob, entropy = np.empty((2, sum(len(forest.places) for forest in forests)), np.float32)
    for forest, part in zip(forests, scores, strict=True):
        logprob[forest.places] = part.logprob.numpy(force=True)
        entropy[forest.places] = part.entropy.numpy(force=True)
    return Scores(logprob, entropy)
