"""How much better than its group each episode did."""

import statistics
from collections.abc import Sequence


def grpo(rewards: Sequence[float | None]) -> list[float | None]:
    """One group's rewards, standardised. An episode without a reward stays out, and has no advantage."""
    scored = [reward for reward in rewards if reward is not None]
    # A flat group is exactly 0, which is what lets the trainer skip it.
    if len(set(scored)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = statistics.fmean(scored), statistics.stdev(scored) + 1e-4
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
