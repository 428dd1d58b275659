"""The models that an algorithm can call on, wherever they run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.protocols import Learner, Scorer
from treadle.records import Episode, HeadOutputs, Ids, Prompt, Turn


@dataclass(frozen=True)
class Teacher:
    scorer: Scorer
    inside: bool  # The trainer, which can then compare the two over the whole vocabulary.
    top_k: int | None
    width: int  # Of its head. Heads are padded past the tokenizer's ids, each in its own way.
    student_width: int

    def reading(self, episodes: Iterable[tuple[Prompt, Episode]]) -> tuple[Turn, ...]:
        """The episodes' turns with the teacher's own prompts, and no id that it lacks."""
        return tuple(self._reading(prompt, turn) for prompt, episode in episodes for turn in episode.turns if turn.ids)

    def top_logprobs(self, turns: Sequence[Turn]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """[N, K] ids and their log-probabilities. Without a `top_k`, the one id is the one that was sampled."""
        scores = self.scorer.score(turns, HeadOutputs(top_k=min(self.top_k or 0, self.width)))
        if scores.ids is None or scores.at_ids is None:
            return np.array([i for turn in turns for i in turn.ids], np.int64)[:, None], scores.logprob[:, None]
        return scores.ids, scores.at_ids

    def logprobs(self, turns: Sequence[Turn]) -> NDArray[Any]:
        return self.scorer.score(turns).logprob

    def _reading(self, prompt: Prompt, turn: Turn) -> Turn:
        context = turn.context
        if prompt.teacher_ids and context[: len(prompt.ids)] == prompt.ids:
            context = prompt.teacher_ids + context[len(prompt.ids) :]
        return replace(turn, context=self._known(context), ids=self._known(turn.ids), experts=None)

    def _known(self, ids: Ids) -> Ids:
        return ids if self.width >= self.student_width else tuple(min(i, self.width - 1) for i in ids)


@dataclass(frozen=True)
class Models:
    learner: Learner
    reference: Scorer | None = None  # The starting model, when `algorithm.kl` is set.
    teacher: Teacher | None = None
