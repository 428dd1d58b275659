"""Several training sets drawn by weight, and the curriculum that passes over prompts whose groups were flat."""

import functools
import hashlib
import heapq
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.prompts import TrainingSet
from treadle.data.rows import permutation
from treadle.records import Group, Prompt, Request


@dataclass(frozen=True)
class Mixture:
    """Plain training data is a mixture of one source."""

    sets: Sequence[TrainingSet]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sets))

    @property
    def fingerprint(self) -> str:
        return _joined([it.fingerprint for it in self.sets])

    @property
    def rows_fingerprint(self) -> str:
        return _joined([it.rows_fingerprint for it in self.sets])


def _joined(fingerprints: list[str]) -> str:
    return fingerprints[0] if len(fingerprints) == 1 else hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()


def interleaved(weights: Sequence[float]) -> Callable[[int], tuple[int, int]]:
    """For a draw: its source, and how many of that source's come before it. It has no position to save or lose.

    A source's draw k is due at (k + 1/2) / its share, and the earliest goes first, so any stretch has each one's share.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares, half = [weight / sum(exact) for weight in exact], Fraction(1, 2)

    def place(draw: int) -> tuple[int, int]:
        earlier = max(draw - len(shares), 0)  # No more than `draw` are due by then.
        counts = [math.floor(earlier * share + half) for share in shares]
        due = sorted(((count + half) / shares[source], source, count) for source, count in enumerate(counts))
        for _ in range(draw - sum(counts)):
            time, source, count = due[0]
            heapq.heapreplace(due, (time + 1 / shares[source], source, count + 1))
        return due[0][1:]

    return place


class Curriculum:
    """The prompt of each draw. Every source goes through its own epochs, each in a new order.

    A prompt whose last group was flat is taken with a chance of `flat_weight`. Otherwise the next of the same source
    is tried, so the sources keep their shares. With a `flat_weight` of 1 there is no state.
    """

    def __init__(self, mixture: Mixture, seed: int, flat_weight: float = 1) -> None:
        self._sets, self._seed, self._flat_weight = mixture.sets, seed, flat_weight
        self._place = interleaved(mixture.weights)
        self._order = functools.lru_cache(maxsize=2 * len(self._sets))(self._shuffle)
        self.load_state_dict({})

    def __call__(self, draw: int) -> Prompt | None:
        """None for a row that turns out to be of no use."""
        source, number = self._place(draw)
        at = self._open[draw][1] if draw in self._open else self._next(source, number)
        prompt = self._sets[source].get(at)
        if prompt and self._flat_weight < 1:
            self._open[draw] = source, at  # When a resume draws it again, more is known, which must not change it.
        return prompt

    def observe(self, groups: Iterable[Group]) -> None:
        for group in groups:
            place = self._open.pop(group.draw, None)
            if place and sum(episode.reward is not None for episode in group.episodes) > 1:
                flat = self._flat[place[0]]
                (flat.add if group.flat else flat.discard)(place[1])

    def metrics(self) -> dict[str, float]:
        share = sum(map(len, self._flat)) / sum(map(len, self._sets))
        return {"flat_prompts": share} if self._flat_weight < 1 else {}

    def state_dict(self) -> dict[str, Any]:
        if self._flat_weight == 1 and not any(self._passed):
            return {}
        sources = [
            {"rows": rows.fingerprint, "passed": passed, "flat": sorted(flat)}
            for rows, passed, flat in zip(self._sets, self._passed, self._flat, strict=True)
        ]
        return {"sources": sources, "open": [[draw, *place] for draw, place in self._open.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What was known of a source whose rows have changed is dropped."""
        self._passed = [0] * len(self._sets)  # By source: how many of its prompts have been passed over,
        self._flat = [set[int]() for _ in self._sets]  # and the rows whose last group was flat.
        self._open: dict[int, tuple[int, int]] = {}  # By draw, the source and row of those that have no group yet.
        for source, (rows, stored) in enumerate(zip(self._sets, state.get("sources", ()), strict=False)):
            if stored["rows"] == rows.fingerprint:
                self._passed[source], self._flat[source] = stored["passed"], set(stored["flat"])
                own = ((draw, at) for draw, its, at in state["open"] if its == source == self._place(draw)[0])
                self._open |= {draw: (source, at) for draw, at in own}

    def _next(self, source: int, number: int) -> int:
        while True:
            tried = number + self._passed[source]
            epoch, index = divmod(tried, len(self._sets[source]))
            at = int(self._order(source, epoch)[index])
            luck = Request.seed_of(f"{self._seed}/{source}/{tried}") / 2**63
            if at not in self._flat[source] or luck <= self._flat_weight:
                return at
            self._passed[source] += 1

    def _shuffle(self, source: int, epoch: int) -> NDArray[np.int64]:
        """Two sources of one file get different orders."""
        return permutation(len(self._sets[source]), self._seed, epoch, *((3, source) if source else ()))
