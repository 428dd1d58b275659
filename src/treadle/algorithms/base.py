"""What the loop asks of any algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import FrozenModel, Models
from treadle.algorithms.updates import Metrics, held_out_divergence
from treadle.config import Config
from treadle.protocols import Scorer
from treadle.records import Group, Outcome


class BaseAlgorithm(ABC):
    """It says which roles it needs, learns from a step's groups, and may keep state in checkpoints."""

    config_defaults: ClassVar[Mapping[str, Any]] = {}  # By dotted key, for those that a config does not set.

    def __init__(self, config: Config) -> None:
        self.config = config

    def roles(self) -> Collection[str]:
        """Among `train`, `rollout`, `critic`, `reference`, `teacher` and the names under `scorers`."""
        return ["train", "rollout"] if self.config.algorithm.on_policy else ["train"]

    @abstractmethod
    def step(self, groups: Sequence[Group], models: Models, step: int) -> Outcome:
        """Learn from scored groups. `step` counts from 1."""

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint keeps of this object. It must be JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Go back to what `state_dict` returned, after a resume or the loss of a worker."""

    @property
    def measures_held_out(self) -> bool:
        """Whether an evaluation wakes the trainer for `held_out_metrics`."""
        return bool(self.config.teachers)

    def held_out_metrics(self, groups: Sequence[Group], policy: Scorer, frozen: Mapping[str, FrozenModel]) -> Metrics:
        """What the models say of one held-out set, for its line of eval.jsonl."""
        teacher = frozen["teacher"].for_prompt(groups[0].prompt)
        return {"divergence": held_out_divergence(self.divergence, groups, policy, teacher)} if teacher else {}

    @property
    def divergence(self) -> Divergence:
        """What evaluation measures against a teacher."""
        return Divergence(beta=1)
