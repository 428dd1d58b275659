"""REINFORCE with a running mean of the rewards as its baseline. That mean is state, which checkpoints keep.

make quickstart ARGS="algorithm.name=examples/custom_algorithm/running_baseline.py:RunningBaseline"
"""

import statistics

import treadle


class RunningBaseline(treadle.Algorithm):
    def __init__(self, config, decay=0.9):
        super().__init__(config)
        self.decay = decay
        self.baseline = 0.0

    def advantages(self, groups):
        rewards = [[episode.reward for episode in group.episodes] for group in groups]
        advantages = [[None if reward is None else reward - self.baseline for reward in some] for some in rewards]
        if scored := [reward for some in rewards for reward in some if reward is not None]:
            self.baseline = self.decay * self.baseline + (1 - self.decay) * statistics.fmean(scored)
        return advantages

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]
