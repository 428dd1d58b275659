"""What a model on this rank says of a batch's tokens, in micro-batches. It is the same for every back end."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.transfers import Download, upload
from treadle.algorithms.packing import PADDING, in_order, pack
from treadle.devices.accelerator import memory_report, release_memory
from treadle.errors import OutOfMemory, RunError
from treadle.model.head import Head, Target
from treadle.records import NOTHING_MORE, Ask, Forest, Scores, Turn
from treadle.trainer.body import Body
from treadle.trainer.budget import Remedy

log = logging.getLogger(__name__)
T = TypeVar("T")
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
            return self.fitting(turns, lambda: self.run(turns, ask, lambda forest, scores: None))()

    def fitting(self, turns: Sequence[Turn], attempt: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """An attempt that runs out of memory is made again, from its start, with settings that need less."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                report = memory_report(self.body.device)
            undo()
            remedy = self._remedy(turns, report)
            settings = ", ".join(f"train.{key}={str(value).lower()}" for key, value in remedy.items())
            if not self.body.economise(remedy):
                raise OutOfMemory(f"It ran out of memory, and needs {settings}. {report}", remedy)
            log.warning(f"A pass ran out of memory. Its batch is redone with {settings}, which changes no result.")
            release_memory()  # Only now, when the exception no longer holds the pass's tensors.

    def _remedy(self, turns: Sequence[Turn], report: str) -> Remedy:
        lengths = [len(turn.context) + len(turn.ids) - 1 for turn in turns]
        largest, longest = min(self.body.budget.tokens, sum(lengths)), max(lengths, default=0)
        if largest > longest:
            return {"micro_batch_tokens": max(largest // 2, longest)}
        if torch.is_grad_enabled() and self.body.can_recompute:
            return {"activation_checkpointing": True}
        raise RunError(
            f"One sample of {longest + 1} tokens does not fit in memory. Lower sampling.max_tokens, or see what "
            f"`treadle plan` advises. {report}"
        )

    def run(
        self, turns: Sequence[Turn], ask: Ask, loss: Callable[[Forest, Scores[Tensor]], Tensor | None]
    ) -> Callable[[], Scores[NDArray[Any]]]:
        """The backward pass runs from whatever `loss` makes of each micro-batch's scores. Only the result waits."""
        lesson = self.teacher.lesson(ask.teacher_turns) if ask.divergence and self.teacher else None
        forests, kept = self._forests(turns), []

        def finish(forest: Forest, hidden: Tensor, head: Head) -> Tensor | None:
            scores = self._answer(
                forest, hidden, replace(head, temperature=ask.temperature or self._temperature), ask, lesson
            )
            kept.append((list(columns := scores.columns()), Download(*columns.values())))
            return loss(forest, scores)

        routes = [None if own is None else Download(own) for own in self.body.run(forests, finish)]

        def result() -> Scores[NDArray[Any]]:
            scores = []
            for forest, (names, columns), own in zip(forests, kept, routes, strict=False):
                arrays: dict[str, Any] = dict(zip(names, columns.arrays(), strict=True))
                scores.append(Scores(**arrays, **(_routing(forest, own.arrays()[0], ask) if own else {})))
            return in_order(forests[: len(scores)], scores)

        return result

    def lesson(self, turns: Sequence[Turn]) -> Lesson | None:
        """As a teacher, which may be offloaded afterwards."""
        with torch.no_grad(), self._in_use():
            return self.fitting(turns, lambda: self._lesson(turns))

    def _lesson(self, turns: Sequence[Turn]) -> Lesson | None:
        forests, heads, hiddens = self._forests(turns), list[Head](), []

        def finish(forest: Forest, hidden: Tensor, head: Head) -> None:
            heads.append(heads[0] if heads else replace(head.whole_copy(), temperature=self._temperature))
            hiddens.append(Download(self.body.context.join(hidden, forest)))

        self.body.run(forests, finish)
        if not heads:
            return None
        by_forest = torch.cat([hidden.tensors()[0] for hidden in hiddens])
        return heads[0], by_forest[torch.from_numpy(np.concatenate([it.places for it in forests]).argsort())]

    def _answer(self, forest: Forest, hidden: Tensor, head: Head, ask: Ask, lesson: Lesson | None) -> Scores[Tensor]:
        context, device = self.body.context, self.body.device
        places, targets = (values[context.pairs(forest)] for values in (forest.places, forest.targets))
        ids = None if ask.ids is None else upload(ask.ids[places], device)
        ids = head.likeliest(hidden, ask.top_k) if ask.top_k else ids
        target = None
        if ask.divergence:
            assert lesson is not None, "Only a teacher in the trainer gives its whole vocabulary."
            target = Target(lesson[0], upload(lesson[1][torch.from_numpy(places)], device), ask.divergence)
        scores = head.score(hidden, upload(targets, device), ids, target)
        scores = replace(scores, ids=ids) if ask.top_k else scores
        joined: dict[str, Any] = {name: context.join(values, forest) for name, values in scores.columns().items()}
        return Scores(**joined)

    def _forests(self, turns: Sequence[Turn]) -> list[Forest]:
        """As many on every rank, since each pass of a sharded model is a series of collectives."""
        forests = pack(turns, self.body.budget.tokens, self.body.packs, self.body.budget.elastic)
        forests += [PADDING] * (self.body.most(len(forests)) - len(forests))
        return [self.body.context.padded(forest) for forest in forests]


def _routing(forest: Forest, own: NDArray[np.int16], ask: Ask) -> dict[str, Any]:
    """The fields of `Scores` that concern experts."""
    differs = np.sort(own) != np.sort(own if forest.experts is None else forest.experts)
    experts = tuple(own[path] for path in forest.paths) if ask.experts else ()
    return {"rerouted": differs.any(-1).mean(1, dtype=np.float32)[forest.sources], "experts": experts}
