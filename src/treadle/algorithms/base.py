"""What the loop asks of any algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from treadle.algorithms.divergence import Divergence
from treadle.algorithms.models import Models
from treadle.config import Config
from treadle.records import Group, Outcome


class BaseAlgorithm(ABC):
    """It says which roles it needs, learns from a step's groups, and may keep state in checkpoints."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def roles(self) -> Collection[str]:
        """Among `train`, `rollout`, `reference`, `teacher` and the names under `scorers`."""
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
    def divergence(self) -> Divergence:
        """What evaluation measures against a teacher."""
        return Divergence(beta=1)
