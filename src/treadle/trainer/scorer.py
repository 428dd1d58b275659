"""What a model on this rank says of a batch's tokens, in micro-batches. It is the same for every back end."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.algorithms.packing import PADDING, in_order, pack
from treadle.model.head import Head, Target
from treadle.records import NOTHING_MORE, Ask, Forest, Scores, Turn
from treadle.trainer.body import Body

Lesson = tuple[Head, Tensor]  # A teacher's whole head, and its hidden state for each token, in host memory.


class BodyScorer:
    def __init__(
        self, body: Body, temperature: float, in_use: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> None:
        """`in_use` surrounds each call, to bring the model in or to switch its adapters off."""
        self.body = body
        self.teacher: BodyScorer | None = None
        self._temperature = temperature
        self._in_use = in_use

    def score(self, turns: Sequence[Turn], ask: Ask = NOTHING_MORE) -> Scores[NDArray[Any]]:
        """Like `run`, it is empty on a rank that has no part of the head."""
        with torch.no_grad(), self._in_use():
            return self.run(turns, ask, lambda forest, scores: None)

    def run(
        self, turns: Sequence[Turn], ask: Ask, loss: Callable[[Forest, Scores[Tensor]], Tensor | None]
    ) -> Scores[NDArray[Any]]:
        """The backward pass runs from whatever `loss` makes of each micro-batch's scores."""
        lesson = self.teacher.lesson(ask.teacher_turns) if ask.divergence and self.teacher else None
        forests, kept = self._forests(turns), []

        def finish(forest: Forest, hidden: Tensor, head: Head) -> Tensor | None:
            scores = self._answer(
                forest, hidden, replace(head, temperature=ask.temperature or self._temperature), ask, lesson
            )
            kept.append({name: values.detach() for name, values in scores.columns().items()})
            return loss(forest, scores)

        routes = self.body.run(forests, finish)
        scores = []
        for forest, columns, own in zip(forests, kept, routes, strict=False):
            arrays: dict[str, Any] = {name: values.numpy(force=True) for name, values in columns.items()}
            scores.append(Scores(**arrays, **_routing(forest, own, ask)))
        return in_order(forests[: len(scores)], scores)

    def lesson(self, turns: Sequence[Turn]) -> Lesson | None:
        """As a teacher, which may be offloaded afterwards."""
        forests, heads, hiddens = self._forests(turns), list[Head](), []

        def finish(forest: Forest, hidden: Tensor, head: Head) -> None:
            heads.append(heads[0] if heads else replace(head.whole_copy(), temperature=self._temperature))
            hiddens.append(self.body.context.join(hidden, forest).cpu())

        with torch.no_grad(), self._in_use():
            self.body.run(forests, finish)
        if not heads:
            return None
        return heads[0], torch.cat(hiddens)[torch.from_numpy(np.concatenate([it.places for it in forests]).argsort())]

    def _answer(self, forest: Forest, hidden: Tensor, head: Head, ask: Ask, lesson: Lesson | None) -> Scores[Tensor]:
        context, device = self.body.context, self.body.device
        places, targets = (values[context.pairs(forest)] for values in (forest.places, forest.targets))
        ids = None if ask.ids is None else torch.from_numpy(ask.ids[places]).to(device)
        ids = head.likeliest(hidden, ask.top_k) if ask.top_k else ids
        target = None
        if ask.divergence:
            assert lesson is not None, "Only a teacher in the trainer gives its whole vocabulary."
            target = Target(lesson[0], lesson[1][torch.from_numpy(places)].to(device), ask.divergence)
        scores = head.score(hidden, torch.from_numpy(targets).to(device), ids, target)
        scores = replace(scores, ids=ids) if ask.top_k else scores
        joined: dict[str, Any] = {name: context.join(values, forest) for name, values in scores.columns().items()}
        return Scores(**joined)

    def _forests(self, turns: Sequence[Turn]) -> list[Forest]:
        """As many on every rank, since each pass of a sharded model is a series of collectives."""
        forests = pack(turns, self.body.budget.tokens, self.body.packs, self.body.budget.elastic)
        forests += [PADDING] * (self.body.most(len(forests)) - len(forests))
        return [self.body.context.padded(forest) for forest in forests]


def _routing(forest: Forest, own: NDArray[np.int16] | None, ask: Ask) -> dict[str, Any]:
    """The fields of `Scores` that concern experts."""
    if own is None:
        return {}
    differs = np.sort(own) != np.sort(own if forest.experts is None else forest.experts)
    experts = tuple(own[path] for path in forest.paths) if ask.experts else ()
    return {"rerouted": differs.any(-1).mean(1, dtype=np.float32)[forest.sources], "experts": experts}
