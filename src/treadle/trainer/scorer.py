"""What a model on this rank says of a batch's tokens, in micro-batches. It is the same for every back end."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.accelerator.device import memory_report, release_memory
from treadle.accelerator.transfers import Download, Offload, upload
from treadle.algorithms.packing import PADDING, in_order, pack
from treadle.errors import OutOfMemory, RunError
from treadle.model.allowed import Allowed
from treadle.model.head import Head, TeacherDistribution
from treadle.records import LOGPROBS_ONLY, HeadOutputs, PackedBatch, Scores, Turn
from treadle.trainer.backend import ModelBackend, Remedy

log = logging.getLogger(__name__)


T = TypeVar("T")
TeacherOutputs = tuple[Head, Tensor]  # A teacher's whole head, and its hidden state for each token, in host memory.


@dataclass
class LocalScorer:
    backend: ModelBackend
    temperature: float
    # It surrounds each call, to bring the model in or to switch its adapters off.
    in_use: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    frozen: Mapping[str, "LocalScorer"] = field(default_factory=dict)  # By role: those that it can be compared with.

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        """Like `run`, it is empty on a rank that has no part of the head."""
        with torch.no_grad(), self.in_use():
            return self.fitting(turns, lambda: self.run(turns, ask, lambda packed, scores: None))()

    def fitting(self, turns: Sequence[Turn], attempt: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """An attempt that runs out of memory is made again, from its start, with settings that need less."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                report = memory_report(self.backend.device)
            undo()
            remedy = self._remedy(turns, report)
            settings = ", ".join(f"train.{key}={str(value).lower()}" for key, value in remedy.items())
            if not self.backend.reduce_memory(remedy):
                raise OutOfMemory(f"It ran out of memory, and needs {settings}. {report}", remedy)
            log.warning(f"A pass ran out of memory. Its batch is redone with {settings}, which changes no result.")
            release_memory()  # Only now, when the exception no longer holds the pass's tensors.

    def _remedy(self, turns: Sequence[Turn], report: str) -> Remedy:
        lengths = [len(turn.context) + len(turn.ids) - 1 for turn in turns]
        largest = min(self.backend.budget.tokens, sum(lengths))
        longest = max(lengths, default=0)
        if largest > longest:
            return {"micro_batch_tokens": max(largest // 2, longest)}
        if torch.is_grad_enabled() and self.backend.can_recompute:
            return {"activation_checkpointing": True}
        raise RunError(
            f"One sample of {longest + 1} tokens does not fit in memory. Lower sampling.max_tokens, or see what "
            f"`treadle plan` advises. {report}"
        )

    def run(
        self, turns: Sequence[Turn], ask: HeadOutputs, loss: Callable[[PackedBatch, Scores[Tensor]], Tensor | None]
    ) -> Callable[[], Scores[NDArray[Any]]]:
        """The backward pass runs from whatever `loss` makes of each micro-batch's scores. Only the result waits."""
        teacher_outputs = self.frozen[ask.teacher].teacher_outputs(ask.teacher_turns) if ask.divergence else None
        micro_batches, kept = self._micro_batches(turns), []
        masks = _masks(turns)

        def finish(packed: PackedBatch, hidden: Tensor, head: Head) -> Tensor | None:
            own = packed.places[self.backend.context.pairs(packed)] if masks else ()
            allowed = Allowed.of([masks[place] for place in own], self.backend.device)
            head = replace(head, temperature=ask.temperature or self.temperature, allowed=allowed)
            scores = self._answer(packed, hidden, head, ask, teacher_outputs)
            columns = scores.columns()
            kept.append((list(columns), Download(*columns.values())))
            return loss(packed, scores)

        routes = [None if own is None else Download(own) for own in self.backend.run(micro_batches, finish)]

        def result() -> Scores[NDArray[Any]]:
            scores = []
            for packed, (names, columns), own in zip(micro_batches, kept, routes, strict=False):
                arrays: dict[str, Any] = dict(zip(names, columns.arrays(), strict=True))
                scores.append(Scores(**arrays, **(_routing(packed, own.arrays()[0], ask) if own else {})))
            return in_order(micro_batches[: len(scores)], scores)

        return result

    def teacher_outputs(self, turns: Sequence[Turn]) -> TeacherOutputs | None:
        """As a teacher, which may be offloaded afterwards."""
        with torch.no_grad(), self.in_use():
            return self.fitting(turns, lambda: self._teacher_outputs(turns))

    def _teacher_outputs(self, turns: Sequence[Turn]) -> TeacherOutputs | None:
        micro_batches, heads, hiddens = self._micro_batches(turns), list[Head](), []

        def finish(packed: PackedBatch, hidden: Tensor, head: Head) -> None:
            heads.append(heads[0] if heads else replace(head.whole_copy(), temperature=self.temperature))
            hiddens.append(Download(self.backend.context.join(hidden, packed)))

        self.backend.run(micro_batches, finish)
        if not heads:
            return None
        in_packed_order = torch.cat([hidden.tensors()[0] for hidden in hiddens])
        order = np.concatenate([packed.places for packed in micro_batches]).argsort()
        return heads[0], in_packed_order[torch.from_numpy(order)]

    def _answer(
        self, packed: PackedBatch, hidden: Tensor, head: Head, ask: HeadOutputs, teacher_outputs: TeacherOutputs | None
    ) -> Scores[Tensor]:
        context, device = self.backend.context, self.backend.device
        places, targets = (values[context.pairs(packed)] for values in (packed.places, packed.targets))
        ids = None if ask.ids is None else upload(ask.ids[places], device)
        ids = head.top_k(hidden, ask.top_k) if ask.top_k else ids
        target = None
        if ask.divergence:
            assert teacher_outputs is not None, "Only a teacher in the trainer gives its whole vocabulary."
            its_hidden = upload(teacher_outputs[1][torch.from_numpy(places)], device)
            target = TeacherDistribution(replace(teacher_outputs[0], allowed=head.allowed), its_hidden, ask.divergence)
        scores = head.score(hidden, upload(targets, device), ids, target)
        scores = replace(scores, ids=ids) if ask.top_k else scores
        joined: dict[str, Any] = {name: context.join(values, packed) for name, values in scores.columns().items()}
        return Scores(**joined)

    def _micro_batches(self, turns: Sequence[Turn]) -> list[PackedBatch]:
        """As many on every rank, since each pass of a sharded model is a series of collectives."""
        micro_batches = pack(turns, self.backend.budget.tokens, self.backend.packs, self.backend.budget.elastic)
        micro_batches += [PADDING] * (self.backend.most(len(micro_batches)) - len(micro_batches))
        return [self.backend.context.padded(packed) for packed in micro_batches]


def _masks(turns: Sequence[Turn]) -> list[bytes | None]:
    """For each sampled token, unless no turn had a grammar."""
    if not any(turn.allowed for turn in turns):
        return []
    return [mask for turn in turns for mask in turn.allowed or [None] * len(turn.ids)]


def _routing(packed: PackedBatch, own: NDArray[np.int16], ask: HeadOutputs) -> dict[str, Any]:
    """The fields of `Scores` that concern experts."""
    differs = np.sort(own) != np.sort(own if packed.experts is None else packed.experts)
    experts = tuple(own[path] for path in packed.paths) if ask.experts else ()
    return {"rerouted": differs.any(-1).mean(1, dtype=np.float32)[packed.sources], "experts": experts}


def offloaded(backend: ModelBackend, temperature: float) -> LocalScorer:
    """It waits in host memory between calls."""
    away = Offload(keep=True, constant=True)

    @contextlib.contextmanager
    def brought_in() -> Iterator[None]:
        away.restore()
        yield
        away.release(backend.parameters())

    with brought_in():
        return LocalScorer(backend, temperature, brought_in)
