"""What happens in a step, and between two. `Run.steps` and the body of the user's loop call these methods in turn:

begin, then for each step: sample and learn, any number of times, and end_step. Last comes finish.
"""

import copy
import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import Models
from treadle.checkpoint.manager import CheckpointManager
from treadle.errors import InputError
from treadle.protocols import WeightSync
from treadle.records import Group, Outcome, Progress, Prompt, Sampled
from treadle.rollout.collector import Evaluation
from treadle.rollout.steps import Rollout
from treadle.runs.folder import Result
from treadle.runs.recorder import Recorder

Metrics = Mapping[str, float | None]
_JSON = TypeAdapter(dict[str, JsonValue])


@dataclass
class Loop:
    steps: int
    rollout: Rollout
    evaluation: Evaluation
    algorithm: BaseAlgorithm
    models: Models
    weight_sync: WeightSync | None  # None if there is no engine.
    checkpoints: CheckpointManager
    record: Recorder
    export: Callable[[Path, bool], None] | None = None  # Writes the model, where the trainer cannot.
    progress: Progress = field(default_factory=Progress)  # At the end of the last step.
    sampled: list[Sampled] = field(default_factory=list)  # In the step that is under way.
    learned: list[tuple[Sequence[Group], Outcome]] = field(default_factory=list)
    _serving: int | None = None  # The version that the engine serves, or None while the trainer has its turn.
    _staged = 0  # The last step whose checkpoint was staged,
    _evaluated = -1  # and the last that was evaluated.

    @property
    def step(self) -> int:
        """The number of the one that is under way."""
        return self.progress.step + 1

    @property
    def version(self) -> int:
        """Of the trainer's weights."""
        return self.step if self.learned else self.progress.step

    @property
    def groups(self) -> list[Group]:
        """All that it has sampled."""
        return [group for sampled in self.sampled for group in sampled.groups]

    def restore(self, first_state: Mapping[str, Any]) -> None:
        """Go back to the last checkpoint. Without one, the algorithm gets its `first_state`."""
        self._serving = 0  # A trainer that shares its devices starts out asleep.
        self._release()
        self.progress = self.checkpoints.restore()
        self._staged = self.progress.step
        self.rollout.draws.seek(self.progress.position)
        if self.rollout.curriculum:
            self.rollout.curriculum.load_state_dict(self.progress.state.get("curriculum", {}))
        self.algorithm.load_state_dict(copy.deepcopy(self.progress.state.get("algorithm", first_state)))

    def begin(self) -> None:
        if self.record.begin(self.progress.step, self.evaluation.sets):
            self._evaluated = self.progress.step
        self._serve(self.progress.step)
        self._evaluate(self.progress.step in (0, self.steps))

    def sample(self, prompts: Sequence[Prompt] | None) -> list[Group]:
        self._serve(self.version)
        with self.record.phase("rollout"):
            if prompts is None:
                self.sampled.append(self.rollout.collect(self.step))
            else:
                self.sampled.append(self.rollout.collect_given(self.step, prompts, len(self.groups)))
        return list(self.sampled[-1].groups)

    def learn(self, groups: Sequence[Group]) -> Outcome:
        with self.record.phase("train"):
            self._release()
            outcome = _checked_outcome(self.algorithm.step(groups, self.models, self.step))
        self.learned.append((groups, outcome))
        return outcome

    def end_step(self, user_state: Mapping[str, Any], last: bool) -> None:
        step = self.step
        self.rollout.draws.trained(group.draw for group in self.groups)
        state = {"algorithm": checked_state(self.algorithm.state_dict(), "state_dict()"), "loop": user_state}
        if self.rollout.curriculum and (known := self.rollout.curriculum.state_dict()):
            state["curriculum"] = known
        progress = Progress(step, self.rollout.draws.position, state)
        if last or self.checkpoints.due(step, self.evaluation.due(step)):
            with self.record.phase("save" if last else "checkpoint"):
                self._stage(progress)
        self._serve(step)
        self.record.step(step, *self._summary())
        self.progress, self.sampled, self.learned = progress, [], []
        self.checkpoints.write()
        self._evaluate(last)

    def save(self) -> None:
        """Checkpoint the end of the last step, unless that has been done."""
        assert not self.learned
        self._stage(self.progress)
        self.checkpoints.write()

    def finish(self) -> Result:
        if self._staged < self.progress.step:
            self.save()
        self._evaluate(True)
        self.checkpoints.finish()
        self._release()
        return self.record.finish(
            self.progress.step, self.export or self.models.learner.export, self.checkpoints.best()
        )

    def _release(self) -> None:
        if self.weight_sync and self._serving is not None:
            self.weight_sync.release()
        self._serving = None

    def _serve(self, version: int) -> None:
        """An engine that only evaluations use gets no weights between them."""
        if self.rollout.samples:
            self._publish(version)

    def _publish(self, version: int) -> None:
        if self._serving != version:
            self._release()
            with self.record.phase("sync"):
                if self.weight_sync:
                    self.weight_sync.publish(version)
        self._serving = version

    def _stage(self, progress: Progress) -> None:
        self._release()
        self.checkpoints.stage(progress)
        self._staged = progress.step

    def _evaluate(self, always: bool) -> None:
        step = self.progress.step
        if not self.evaluation.sets or self._evaluated == step or not (always or self.evaluation.due(step)):
            return
        self._publish(step)
        with self.record.phase("eval"):
            sets = dict(self.evaluation.collect())
            measured: dict[str, Metrics] = {}
            if self.algorithm.measures_held_out:
                self._release()
                for name, groups in sets.items():
                    measured[name] = self.algorithm.held_out_metrics(groups, self.models.learner, self.models.frozen)
            for name, groups in sets.items():
                self.record.evaluation(step, name, groups, measured.get(name, {}))
        self._evaluated = step
        self._serve(step)

    def _summary(self) -> tuple[Sampled, Outcome]:
        """The step as if it had been one call of each: the groups that it learned from, or else those it sampled."""
        groups = [group for some, _ in self.learned for group in some] or self.groups
        outcomes = [outcome for _, outcome in self.learned]
        metrics = _averaged([outcome.metrics for outcome in outcomes])
        if "logprob_gap" in metrics:  # Only the first update met the weights that sampled.
            metrics["logprob_gap"] = outcomes[0].metrics.get("logprob_gap")
        advantages = [values for outcome in outcomes for values in outcome.advantages]
        by_turn = [values for it in outcomes for values in it.turn_advantages or [()] * len(it.advantages)]
        return Sampled(groups, _averaged([it.metrics for it in self.sampled])), Outcome(advantages, metrics, by_turn)


def _averaged(lines: Sequence[Metrics]) -> dict[str, float | None]:
    averaged = {key: value for line in lines for key, value in line.items()}
    for key in averaged:
        values = [value for line in lines if (value := line.get(key)) is not None]
        has_mean = len(values) > 1 and all(isinstance(value, int | float) for value in values)
        averaged[key] = statistics.fmean(values) if has_mean else next(iter(values), None)
    return averaged


def _checked_outcome(outcome: Outcome) -> Outcome:
    """With Python's own numbers in place of NumPy's and torch's."""
    if not isinstance(getattr(outcome, "metrics", None), Mapping):
        raise InputError(f"An algorithm's `step` returns treadle.Outcome(advantages, metrics), not {outcome!r:.60}.")
    metrics = {name: _as_json(_scalar(value), f"The metric `{name}`") for name, value in outcome.metrics.items()}
    by_turn = _as_json(getattr(outcome, "turn_advantages", ()), "Outcome.turn_advantages")
    return Outcome(_as_json(outcome.advantages, "Outcome.advantages"), metrics, by_turn)


def _scalar(value: Any) -> Any:
    return value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value


def _as_json(value: Any, name: str) -> Any:
    def plain(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else float(part)

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError):
        raise InputError(f"{name} goes into the logs, so it must be made of numbers. It is {value!r:.60}.") from None


def checked_state(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A copy. What JSON would not give back unchanged, such as a tuple or a number as a key, is refused."""
    try:
        return _JSON.validate_python(state)
    except ValidationError as error:
        found = error.errors()[0]["input"]
        raise InputError(
            f"{name} goes into checkpoints, so it must hold only numbers, text, lists, and dicts whose keys are text. "
            f"It has {found!r:.60}, a {type(found).__name__}."
        ) from None
