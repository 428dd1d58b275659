"""Log-probabilities from a model in this process, in micro-batches."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.packing import PADDING, in_order, pack
from treadle.model.policy import Policy
from treadle.records import Forest, Scores, Turn
from treadle.trainer.torch.sharding import ALONE, Ranks


class TorchScorer:
    def __init__(self, policy: Policy, temperature: float, budget: int, ranks: Ranks = ALONE) -> None:
        self.policy = policy
        self.temperature = temperature
        self.budget = budget
        self._ranks = ranks

    def forests(self, turns: Sequence[Turn]) -> list[Forest]:
        """As many on every rank, since each pass of a sharded model is a series of collectives."""
        forests = pack(turns, self.budget, share=self.policy.abilities.packs)
        return forests + [PADDING] * (self._ranks.most(len(forests)) - len(forests))

    @torch.no_grad()
    def score(self, turns: Sequence[Turn]) -> Scores[NDArray[np.float32]]:
        forests = self.forests(turns)
        scores = [self.policy(forest, self.temperature) for forest in forests]
        self._ranks.settle(self.policy)
        return as_arrays(forests, scores)


def as_arrays(forests: Sequence[Forest], scores: Sequence[Scores[Tensor]]) -> Scores[NDArray[np.float32]]:
    parts = [Scores(part.logprob.numpy(force=True), part.entropy.numpy(force=True)) for part in scores]
    return in_order([forest.places for forest in forests], parts)
