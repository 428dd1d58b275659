"""What a model in this process says of a batch's tokens, in micro-batches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.packing import PADDING, in_order, pack
from treadle.model.head import Head, Target
from treadle.model.policy import Policy
from treadle.records import NOTHING_MORE, Ask, Forest, Scores, Turn
from treadle.trainer.torch.sharding import ALONE, Ranks


class TorchScorer:
    def __init__(
        self,
        policy: Policy,
        temperature: float,
        budget: int,
        ranks: Ranks = ALONE,
        in_use: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """`in_use` surrounds each call, to bring the model in or to switch its adapters off."""
        self.policy = policy
        self.budget = budget
        self.teacher: TorchScorer | None = None
        self._temperature = temperature
        self._ranks = ranks
        self._in_use = in_use

    def score(self, turns: Sequence[Turn], ask: Ask = NOTHING_MORE) -> Scores[NDArray[Any]]:
        with torch.no_grad(), self._settled():
            return self.run(turns, ask, lambda forest, scores: None)

    def run(
        self, turns: Sequence[Turn], ask: Ask, use: Callable[[Forest, Scores[Tensor]], None]
    ) -> Scores[NDArray[Any]]:
        """`use` is given each micro-batch's scores, and may run their backward pass."""
        lesson = self.teacher.lesson(ask.teacher_turns) if ask.divergence and self.teacher else None
        forests, kept = self._forests(turns), []
        for forest in forests:
            with self.policy.routed(forest) as routes:
                scores = self._answer(forest, ask, lesson)
                use(forest, scores)
            columns: dict[str, Any] = {name: values.detach() for name, values in scores.columns().items()}
            kept.append(Scores(**columns, **routes.report(ask.experts) if routes else {}))
        return in_order(forests, [_as_arrays(scores) for scores in kept])

    def lesson(self, turns: Sequence[Turn]) -> tuple[Head, Tensor]:
        """As a teacher: a copy of its head, and each token's hidden state in host memory. It may then be offloaded."""
        with torch.no_grad(), self._settled():
            forests = self._forests(turns) or [PADDING]
            hidden = torch.cat([self.policy(forest).cpu() for forest in forests])
            head = self._head()
            weight, bias = (None if tensor is None else tensor.clone() for tensor in (head.weight, head.bias))
        order = torch.cat([torch.from_numpy(forest.places) for forest in forests]).argsort()
        return replace(head, weight=weight, bias=bias), hidden[order]

    def _answer(self, forest: Forest, ask: Ask, lesson: tuple[Head, Tensor] | None) -> Scores[Tensor]:
        hidden, head, device = self.policy(forest), self._head(), self.policy.device
        head = replace(head, temperature=ask.temperature or head.temperature)
        ids = None if ask.ids is None else torch.from_numpy(ask.ids[forest.places]).to(device)
        ids = head.likeliest(hidden, ask.top_k) if ask.top_k else ids
        target = None
        if ask.divergence:
            assert lesson is not None, "Only a teacher in the trainer gives its whole vocabulary."
            target = Target(lesson[0], lesson[1][torch.from_numpy(forest.places)].to(device), ask.divergence)
        scores = head.score(hidden, torch.from_numpy(forest.targets).to(device), ids, target)
        return replace(scores, ids=ids) if ask.top_k else scores

    def _head(self) -> Head:
        """After a forward pass, which is when a sharded model has gathered it."""
        return replace(self.policy.head, temperature=self._temperature)

    def _forests(self, turns: Sequence[Turn]) -> list[Forest]:
        """As many on every rank, since each pass of a sharded model is a series of collectives."""
        forests = pack(turns, self.budget, share=self.policy.abilities.packs)
        return forests + [PADDING] * (self._ranks.most(len(forests)) - len(forests))

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        with self._in_use():
            yield
            self._ranks.settle(self.policy)


def _as_arrays(scores: Scores[Tensor]) -> Scores[NDArray[Any]]:
    return Scores(**{name: it.numpy(force=True) for name, it in scores.columns().items()}, experts=scores.experts)
