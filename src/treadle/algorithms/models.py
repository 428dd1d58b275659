"""The models that an algorithm can call on, wherever they run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.config.roles import Role
from treadle.images import ImageToken
from treadle.protocols import Learner, Scorer
from treadle.records import LOGPROBS_ONLY, Episode, HeadOutputs, Ids, Prompt, Scores, Turn


@dataclass(frozen=True)
class FrozenModel:
    """A role that scores: a reference, a teacher or a user's own."""

    role: Role
    scorer: Scorer
    width: int  # Of its head. Heads are padded past the tokenizer's ids, each in its own way.
    student_width: int

    @property
    def inside(self) -> bool:
        """Whether it is in the trainer, which can then compare the two over the whole vocabulary."""
        return not self.role.section.workers

    @property
    def top_k(self) -> int | None:
        return self.role.top_k

    def for_prompt(self, prompt: Prompt) -> "FrozenModel | None":
        """Itself, unless it stands for the teachers of a mixture's sources."""
        return self

    def score(self, turns: Sequence[Turn], ask: HeadOutputs = LOGPROBS_ONLY) -> Scores[NDArray[Any]]:
        return self.scorer.score(turns, ask)

    def reading(self, episodes: Iterable[tuple[Prompt, Episode]]) -> tuple[Turn, ...]:
        """The episodes' turns with this model's own prompts and routing, and no id that it lacks."""
        return tuple(self._reading(prompt, turn) for prompt, episode in episodes for turn in episode.turns if turn.ids)

    def top_logprobs(self, turns: Sequence[Turn]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """[N, K] ids and their log-probabilities. Without a `top_k`, the one id is the one that was sampled."""
        scores = self.scorer.score(turns, HeadOutputs(top_k=min(self.top_k or 0, self.width)))
        if scores.ids is None or scores.at_ids is None:
            return np.array([i for turn in turns for i in turn.ids], np.int64)[:, None], scores.logprob[:, None]
        return scores.ids, scores.at_ids

    likeliest = top_logprobs  # The name that it was released with.

    def logprobs(self, turns: Sequence[Turn]) -> NDArray[Any]:
        return self.scorer.score(turns).logprob

    def _reading(self, prompt: Prompt, turn: Turn) -> Turn:
        context = turn.context
        if self.role.privileged and prompt.teacher_ids and context[: len(prompt.ids)] == prompt.ids:
            context = prompt.teacher_ids + context[len(prompt.ids) :]
        return replace(turn, context=self._known(context), ids=self._known(turn.ids), experts=None)

    def _known(self, ids: Ids) -> Ids:
        if self.width >= self.student_width:
            return ids
        return tuple(i if isinstance(i, ImageToken) else min(i, self.width - 1) for i in ids)


@dataclass(frozen=True)
class Models:
    learner: Learner
    frozen: Mapping[str, FrozenModel] = field(default_factory=dict)  # By role.
    critic: Learner | None = None  # Its scores have a `value`.

    @property
    def reference(self) -> FrozenModel | None:
        return self.frozen.get("reference")

    @property
    def teacher(self) -> FrozenModel | None:
        return self.frozen.get("teacher")
