"""A whole teacher on a device, outside the trainer."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from treadle.config import Config
from treadle.records import Ask, Scores, Turn
from treadle.trainer.frozen import offloaded
from treadle.trainer.scorer import BodyScorer
from treadle.trainer.torch.rank import load_frozen


class TeacherReplica:
    def __init__(self, config: Config, longest: int) -> None:
        assert config.teacher is not None
        body, shares_its_device = load_frozen(config, config.teacher.model), ("teacher",) not in config.pools
        self._scorer = (offloaded if shares_its_device else BodyScorer)(body, config.sampling.temperature)

    def score(self, turns: Sequence[Turn], ask: Ask, model: str) -> Scores[NDArray[Any]]:
        return self._scorer.score(turns, ask)
