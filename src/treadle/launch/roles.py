"""What a runtime gives the loop."""

from dataclasses import dataclass
from typing import Any

from treadle.protocols import Learner, Replicas, Scorer, State, WeightSync


@dataclass(frozen=True)
class Roles:
    engine: Replicas | None
    learner: Learner
    state: State
    reference: Scorer | None
    teacher: Scorer | None
    transport: WeightSync
    facts: dict[str, Any]  # What was chosen for the run, beyond its config.
