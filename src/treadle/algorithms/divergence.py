"""How far a student is from its teacher at each token: over the whole vocabulary, or over the teacher's top k."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from treadle.accelerator.device import exp, precise
from treadle.algorithms.models import FrozenModel
from treadle.records import Batch, HeadOutputs, Scores, Turn

MIN_REST = 1e-7  # What is left of 1 after fp32 probabilities is noise below this.


def jsd_terms(teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    """Each id's part of the generalised Jensen-Shannon divergence, from log-probabilities."""
    if beta == 0:
        return exp(teacher) * (teacher - student)
    if beta == 1:
        return exp(student) * (student - teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * exp(teacher) * (teacher - mixture) + (1 - beta) * exp(student) * (student - mixture)


@dataclass(frozen=True)
class Divergence:
    beta: float
    renormalize: bool = False

    def prepare(self, batch: Batch, teacher: FrozenModel, read: tuple[Turn, ...]) -> Batch:
        """Adds what a call will need. `read` is the batch's turns as the teacher reads them."""
        if teacher.inside and not teacher.top_k:
            terms = functools.partial(jsd_terms, beta=self.beta)
            return replace(batch, ask=HeadOutputs(divergence=terms, teacher=teacher.role.name, teacher_turns=read))
        ids, logprobs = teacher.top_logprobs(read)
        known = ids < teacher.student_width  # The teacher's head may be the wider one.
        columns = {**batch.columns, "teacher_at_ids": logprobs, "known": known}
        return replace(batch, columns=columns, ask=HeadOutputs(ids=np.where(known, ids, 0)))

    def __call__(self, scores: Scores[Tensor], columns: Mapping[str, Tensor]) -> Tensor:
        if scores.divergence is not None:
            return scores.divergence
        assert scores.at_ids is not None
        teacher, student = (self._whole(side, columns["known"]) for side in (columns["teacher_at_ids"], scores.at_ids))
        return jsd_terms(teacher, student, self.beta).sum(1).float()

    def _whole(self, logprobs: Tensor, known: Tensor) -> Tensor:
        """[P, K] log-probabilities of some ids, made into a distribution."""
        logprobs = precise(logprobs).masked_fill(~known, -1e4)  # A probability of 0, with a finite logarithm.
        if self.renormalize:
            return logprobs.log_softmax(1)
        rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=MIN_REST)
        return torch.cat([logprobs, rest.log()], dim=1)
