"""Learning from pairs of a chosen and a rejected reply: DPO with its variants, and a Bradley-Terry reward model.

Both replies are in one micro-batch, after one copy of their prompt. Each of a pair's tokens has the pair's loss, and
their weights add up to one over the number of pairs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from treadle.algorithms.losses import over_turn
from treadle.algorithms.models import FrozenModel
from treadle.algorithms.offline import UNTEMPERED, Offline, Reported
from treadle.algorithms.updates import adding
from treadle.errors import InputError
from treadle.records import Batch, Group, Scores, source_of

_PAIRS = {**Offline.config_defaults, "data.layout": "pairs"}


def batch_of_pairs(groups: Sequence[Group]) -> Batch:
    """Its columns: a token's `pair`, whether it is `chosen`, its reply's `length`, and whether it is the `last`."""
    if any(len(group.episodes) != 2 for group in groups):
        raise InputError("A pair is a group of two episodes: the chosen, and then the rejected.")
    lengths = np.array([[episode.length for episode in group.episodes] for group in groups])
    each, both = lengths.flatten(), lengths.sum(1)
    columns: dict[str, Any] = {
        "weight": np.repeat(1 / (both * len(groups)), both).astype(np.float32),
        "pair": np.repeat(np.arange(len(groups)), both),
        "chosen": np.repeat([True, False] * len(groups), each),
        "length": np.repeat(each, each),
        "last": np.isin(np.arange(each.sum()), each.cumsum() - 1),
    }
    turns = [replace(it, together=n) for n, group in enumerate(groups) for one in group.episodes for it in one.turns]
    sources = tuple(source_of(group.prompt) for group in groups for one in group.episodes for _ in one.turns)
    return Batch(tuple(turns), columns, UNTEMPERED, sources)


def rewards_of(values: Tensor, columns: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For each token, the sum of the values over its pair's chosen reply, and over its rejected one."""
    chosen, pair = columns["chosen"], columns["pair"]
    return over_turn(values * chosen, pair, mean=False), over_turn(values * ~chosen, pair, mean=False)


def _metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {"accuracy": chosen > rejected, "margin": chosen - rejected, "chosen": chosen, "rejected": rejected}


class Dpo(Offline):
    config_defaults: ClassVar[Mapping[str, Any]] = {**_PAIRS, "algorithm.beta": 0.1, "algorithm.loss": "sigmoid"}

    def roles(self) -> Collection[str]:
        return [*super().roles(), *(() if self.config.algorithm.loss == "simpo" else ["reference"])]

    def batch(self, groups: Sequence[Group], frozen: Mapping[str, FrozenModel]) -> Batch:
        batch = batch_of_pairs(groups)
        chosen, weight = batch.columns["chosen"], batch.columns["weight"]
        batch = adding(batch, sft=(chosen / (chosen.sum() * weight)).astype(np.float32))  # Makes a mean over them.
        if not (reference := frozen.get("reference")):
            return batch
        turns = reference.reading((group.prompt, episode) for group in groups for episode in group.episodes)
        # Packed alike, the two models round alike, so that a policy that has not moved has a margin of exactly 0.
        turns = tuple(replace(its, together=ours.together) for its, ours in zip(turns, batch.turns, strict=True))
        return adding(batch, reference=reference.score(turns, UNTEMPERED).logprob)

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor | Reported:
        options = self.config.algorithm
        gain = scores.logprob - columns.get("reference", 0)
        chosen, rejected = rewards_of(gain if options.loss == "sigmoid" else gain / columns["length"], columns)
        if options.loss == "ipo":
            loss = (chosen - rejected - 1 / (2 * options.beta)).square()
        else:
            loss = -F.logsigmoid(options.beta * (chosen - rejected) - options.margin * (options.loss == "simpo"))
        loss = loss - options.sft_weight * columns["sft"] * scores.logprob
        return loss, _metrics(options.beta * chosen, options.beta * rejected)


class RewardModel(Offline):
    config_defaults: ClassVar[Mapping[str, Any]] = {**_PAIRS, "train.head": "score"}

    def roles(self) -> Collection[str]:
        return ["train"]

    def batch(self, groups: Sequence[Group], frozen: Mapping[str, FrozenModel]) -> Batch:
        return batch_of_pairs(groups)

    def loss(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor | Reported:
        assert scores.value is not None
        chosen, rejected = rewards_of(scores.value * columns["last"], columns)
        return -F.logsigmoid(chosen - rejected), _metrics(chosen, rejected)
