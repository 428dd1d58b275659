"""What a reward's worker process loads. It imports neither torch nor the config, so that it starts quickly."""

from collections.abc import Callable
from typing import Any

from treadle.rewards.functions import RewardFunction
from treadle.rewards.styles import RewardOptions, Signature


def load(name: str | Callable[..., Any], options: RewardOptions) -> tuple[RewardFunction, Signature]:
    function = RewardFunction(name, options)
    return function, function.signature
