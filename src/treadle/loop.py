"""The one training loop."""

from dataclasses import dataclass

from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.metrics import held_out_divergence
from treadle.algorithms.models import Models
from treadle.checkpoint.manager import CheckpointManager
from treadle.errors import Preempted
from treadle.protocols import WeightSync
from treadle.rollout.collector import Evaluation
from treadle.rollout.steps import Rollout
from treadle.runs.folder import Result
from treadle.runs.recorder import Recorder


@dataclass(frozen=True)
class Loop:
    steps: int
    rollout: Rollout
    evaluation: Evaluation
    algorithm: Algorithm
    models: Models
    transport: WeightSync
    checkpoints: CheckpointManager
    record: Recorder

    def run(self) -> Result:
        record, draws = self.record, self.rollout.draws
        self.transport.release()
        step, position = self.checkpoints.restore()
        draws.seek(position)
        evaluated = record.begin(step)
        with self.checkpoints.awaited():
            try:
                with record.phase("sync"):
                    self.transport.publish(version=step)
                if not evaluated:
                    self._evaluate(step)
                while step < self.steps:
                    self._train(step + 1)
                    step += 1
                    self._evaluate(step)
            except Preempted:
                self.transport.release()
                self.checkpoints.stage(step, draws.position)
                self.checkpoints.write()
                raise
        self.transport.release()
        return record.finish(self.models.learner.export, self.checkpoints.best())

    def _train(self, step: int) -> None:
        record, draws, last = self.record, self.rollout.draws, step == self.steps
        with record.phase("rollout"):
            sampled = self.rollout.collect(step)
        with record.phase("train"):
            self.transport.release()
            outcome = self.algorithm.step(sampled.groups, self.models, step)
            draws.trained(group.draw for group in sampled.groups)
        if last or self.checkpoints.due(step, self.evaluation.due(step)):
            with record.phase("save" if last else "checkpoint"):
                self.checkpoints.stage(step, draws.position)
        with record.phase("sync"):
            self.transport.publish(version=step)
        record.step(step, sampled, outcome)
        self.checkpoints.write()

    def _evaluate(self, step: int) -> None:
        if not self.evaluation.sets or not (step in (0, self.steps) or self.evaluation.due(step)):
            return
        with self.record.phase("eval"):
            sets, divergences = dict(self.evaluation.collect()), {}
            if teacher := self.models.teacher:
                self.transport.release()
                divergences = held_out_divergence(self.algorithm.divergence, sets, self.models.learner, teacher)
                self.transport.publish(version=step)
            for name, groups in sets.items():
                self.record.evaluation(step, name, groups, divergences.get(name))
