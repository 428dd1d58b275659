"""A run's metrics as series, which the detectors read. It grows a step at a time, during a run or from its logs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runs.logs import Line

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """Of the steps that have a value."""

    steps: Numbers
    values: Numbers

    def __len__(self) -> int:
        return len(self.values)

    def means(self, window: int) -> Numbers:
        """Of each value and those just before it. The first few are of fewer."""
        sums = np.cumsum(self.values)
        sums[window:] = sums[window:] - sums[:-window]
        return sums / np.minimum(np.arange(1, len(self) + 1), window)

    def recent(self, window: int) -> float:
        """NaN, which fails every comparison, if there are too few."""
        return float(self.values[-window:].mean()) if len(self) >= window else math.nan

    def first(self, window: int) -> float:
        return float(self.values[:window].mean()) if len(self) else math.nan

    def since(self, holds: NDArray[np.bool_]) -> int:
        """The step from which something has held without a break, or else the last."""
        broken = np.flatnonzero(~holds)
        return int(self.steps[min(broken[-1] + 1 if len(broken) else 0, len(self) - 1)])

    def jitter(self, end: int) -> float:
        """The noise of one value, from the differences between neighbours before the place `end`."""
        differences = np.diff(self.values[max(end - 30, 0) : end])
        return float(np.sqrt((differences**2).mean() / 2)) if len(differences) else 0.0

    def times(self, factor: float) -> "Series":
        return Series(self.steps, self.values * factor)


@dataclass
class History:
    precision: str = "fp32"
    signs: Mapping[str, float] = field(default_factory=dict)  # -1 for each reward whose weight is negative.
    evals: list[Line] = field(default_factory=list)
    step: int = 0

    def __post_init__(self) -> None:
        self._columns: defaultdict[str, Numbers] = defaultdict(lambda: np.empty((2, 64)))
        self._sizes: dict[str, int] = {}

    def add(self, line: Mapping[str, Any]) -> None:
        self.step = line["step"]
        if is_number(line.get("sampled_reward")):  # With dynamic sampling, `reward` is only of what was kept.
            line = {**line, "reward": line["sampled_reward"]}
        for key, value in line.items():
            if is_number(value):
                column, size = self._columns[key], self._sizes.get(key, 0)
                if size == column.shape[1]:
                    column = self._columns[key] = np.hstack([column, column])
                column[:, size], self._sizes[key] = (self.step, value), size + 1

    def __getitem__(self, key: str) -> Series:
        return Series(*self._columns[key][:, : self._sizes.get(key, 0)])

    @property
    def parts(self) -> dict[str, Series]:
        """Each reward, with higher as better. The numbers that come with one have no known direction."""
        labels = [key[8:] for key in self._sizes if key.startswith("rewards/") and key.count("/") == 1]
        return {label: self[f"rewards/{label}"].times(self.signs.get(label, 1)) for label in labels}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100
