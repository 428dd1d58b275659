"""Rejection sampling: imitate the best samples of each group, and ignore the others.

make quickstart ARGS="algorithm.name=examples/custom_algorithm/best_of_n.py:BestOfN algorithm.args.keep=2"
"""

import treadle


class BestOfN(treadle.Algorithm):
    def __init__(self, config, keep=1):
        super().__init__(config)
        self.keep = keep

    def advantages(self, groups):
        return [self.choose([episode.reward for episode in group.episodes]) for group in groups]

    def choose(self, rewards):
        """1 for the best episodes. None leaves an episode out of the loss."""
        scored = [index for index, reward in enumerate(rewards) if reward is not None]
        best = sorted(scored, key=lambda index: -rewards[index])[: self.keep]
        return [1.0 if index in best else None for index in range(len(rewards))]

    def loss(self, scores, columns):
        return -columns["advantage"] * scores.logprob
