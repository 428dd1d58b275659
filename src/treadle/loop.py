"""The one training loop."""

from dataclasses import dataclass

from treadle.protocols import Algorithm, Learner, Transport
from treadle.rollout.collector import Evaluation, Rollout
from treadle.runs.folder import Result
from treadle.runs.recorder import Recorder


@dataclass(frozen=True)
class Loop:
    steps: int
    rollout: Rollout
    evaluation: Evaluation
    algorithm: Algorithm
    learner: Learner
    transport: Transport
    record: Recorder

    def run(self) -> Result:
        record = self.record
        record.begin()
        with record.phase("sync"):
            self.transport.publish(version=0)
        record.evaluation(0, self.evaluation.collect())
        for step in range(1, self.steps + 1):
            with record.phase("rollout"):
                groups = self.rollout.collect(step)
            with record.phase("train"):
                self.transport.release()
                outcome = self.algorithm.step(groups, self.learner, step)
            with record.phase("sync"):
                self.transport.publish(version=step)
            record.step(step, groups, outcome)
            if step == self.steps or self.evaluation.due(step):
                record.evaluation(step, self.evaluation.collect())
        self.transport.release()
        return record.finish(self.learner.save)
