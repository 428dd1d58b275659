"""In a mixture, the teachers of the sources as one frozen model, so that an algorithm need know of only one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.algorithms.models import FrozenModel
from treadle.errors import InputError
from treadle.records import LOGPROBS_ONLY, HeadOutputs, Prompt, Scores, Turn


@dataclass(frozen=True)
class SourceTurn(Turn):
    source: str = ""


@dataclass(frozen=True)
class TeacherRouter:
    teachers: Mapping[str, FrozenModel]  # By source, for those that have one.

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        """Each teacher is called once. A token that has none gets NaN."""
        if not all(isinstance(turn, SourceTurn) for turn in turns):
            raise InputError("Each source has its own teacher, so give it the turns that its `reading` returns.")
        own = [self.teachers.get(getattr(turn, "source", "")) for turn in turns]
        if ask.top_k and None in own:
            raise InputError("Some of these prompts have no teacher. Set `teacher` for the whole run.")
        lengths = [len(turn.ids) for turn in turns]
        columns: dict[str, Any] = {name: np.full(sum(lengths), np.nan, np.float32) for name in ("logprob", "entropy")}
        for name, teacher in {it.role.name: it for it in own if it}.items():
            taught = [it is not None and it.role.name == name for it in own]
            scores = teacher.score([turn for turn, its in zip(turns, taught, strict=True) if its], ask)
            for column, values in scores.columns().items():
                whole = columns.setdefault(column, np.zeros((sum(lengths), *values.shape[1:]), values.dtype))
                whole[np.repeat(taught, lengths)] = values
        return Scores(**columns)


@dataclass(frozen=True)
class SourceTeachers(FrozenModel):
    """Its `role` is that of the first."""

    scorer: TeacherRouter

    @classmethod
    def of(cls, teachers: Mapping[str, FrozenModel]) -> Self:
        first = next(iter(teachers.values()))
        return cls(first.role, TeacherRouter(teachers), min(it.width for it in teachers.values()), first.student_width)

    def for_prompt(self, prompt: Prompt) -> FrozenModel | None:
        return self.scorer.teachers.get(prompt.source)

    def _reading(self, prompt: Prompt, turn: Turn) -> Turn:
        teacher = self.for_prompt(prompt)
        return SourceTurn(**vars(teacher._reading(prompt, turn) if teacher else turn), source=prompt.source)
