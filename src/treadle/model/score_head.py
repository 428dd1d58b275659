"""A head that gives one number for each position, in place of the next token's logits: a critic's or a reward model's.

It has the name that transformers' sequence classifiers give theirs, so the model's tensors are those of one.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.head import Head
from treadle.records import Scores

SCORE = "score.weight"


class ScoreLayer(nn.Module):
    """It is always fp32. Called by the model, it only passes the hidden states on."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float())

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden


def add_score_layer(model: Any, weight: Tensor | None = None) -> None:
    """It starts from a [1, W] `weight`, or at 0."""
    head = model.get_output_embeddings()
    name = next(name for name, child in model.named_children() if child is head)
    model.score = ScoreLayer(head.weight.new_zeros(1, head.weight.shape[1]) if weight is None else weight)
    delattr(model, name)
    vars(model)[name] = model.score  # The forward pass finds it there, and no tensor gets a second name.


def has_score_layer(model: Any) -> bool:
    return isinstance(getattr(model, "score", None), ScoreLayer)


@dataclass(frozen=True)
class ScoreHead(Head):
    """With no `weight`, its "logits" are the hidden states, which is what the probe then compares."""

    vector: Tensor = field(kw_only=True)

    def score(self, hidden: Tensor, *_: Any, **__: Any) -> Scores[Tensor]:
        values = (hidden.float() * self.vector.float()).sum(1)
        return Scores(torch.zeros_like(values), torch.zeros_like(values), value=values)
