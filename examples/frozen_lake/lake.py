"""Gymnasium's FrozenLake in words, with a reward for each move. The lake is its usual one, and is not slippery."""

import gymnasium

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}


class Lake(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("FrozenLake-v1", is_slippery=False))
        self.map = self.unwrapped.desc

    def reset(self, seed=None):
        state, _ = self.env.reset(seed=seed)
        self.place = divmod(state, len(self.map))
        return self.view(), {"won": 0}

    def step(self, action):
        state, won, ended, truncated, _ = self.env.step(action)
        before, self.place = self.place, divmod(state, len(self.map))
        closer = sum(self.place) > sum(before)
        reward = 1 if won else -0.2 if ended else 0.1 if closer else -0.1
        return self.view(), reward, ended, truncated, {"won": won}

    def view(self):
        row, column = self.place
        safe = [name for name, (down, right) in MOVES.items() if self.is_safe(row + down, column + right)]
        return f"Safe moves: {', '.join(safe)}."

    def is_safe(self, row, column):
        return 0 <= min(row, column) <= max(row, column) < len(self.map) and self.map[row][column] != b"H"
