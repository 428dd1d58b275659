"""A loss may return metrics beside its values. Each is averaged over tokens as the loss is, on whatever rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from treadle.accelerator.device import precise
from treadle.accelerator.transfers import Download
from treadle.errors import InputError
from treadle.protocols import Loss
from treadle.records import Scores

Totals = Mapping[str, tuple[float, float]]  # For each metric, a weighted sum and the sum of the weights.


class ReportingLoss:
    """Gives a loss's values alone, and adds its metrics up over the micro-batches."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._totals: dict[str, Tensor] = {}

    def __call__(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        result, weight = self._loss(scores, columns), columns["weight"]
        if not isinstance(result, tuple):
            return result
        if len(result) != 2 or not isinstance(result[1], Mapping):
            raise InputError("A loss returns a value for each token, or those and a dict of metrics.")
        for name, values in result[1].items():
            if not isinstance(values, Tensor | int | float) or getattr(values, "shape", ()) not in ((), weight.shape):
                raise InputError(f"The loss's metric `{name}` should be a number, or a tensor of one for each token.")
            total = torch.stack([precise((weight * values).detach()).sum(), precise(weight).sum()])
            self._totals[name] = total + self._totals.get(name, 0)
        return result[0]

    def totals(self) -> Callable[[], Totals]:
        """Only the result waits."""
        if not self._totals:
            return dict
        download = Download(*self._totals.values())
        return lambda: {name: tuple(it.tolist()) for name, it in zip(self._totals, download.arrays(), strict=True)}


def added_up(parts: Iterable[Totals]) -> Totals:
    totals = defaultdict[str, tuple[float, float]](lambda: (0.0, 0.0))
    for part in parts:
        for name, (total, weight) in part.items():
            totals[name] = (totals[name][0] + total, totals[name][1] + weight)
    return dict(totals)


def averaged(parts: Iterable[Totals]) -> dict[str, float | None]:
    return {name: total / weight if weight else None for name, (total, weight) in added_up(parts).items()}
