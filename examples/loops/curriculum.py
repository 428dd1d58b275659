"""Sums with one more digit each time that the model has mastered the last. The level is kept in checkpoints.

python examples/loops/curriculum.py CONFIG [key=value ...]
"""

import random
import statistics
import sys

import treadle


def sums(digits, count, seed):
    rng = random.Random(seed)  # Seeded by the step, so that a resume asks the same.
    pairs = [(rng.randrange(10**digits), rng.randrange(10**digits)) for _ in range(count)]
    return [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


def main(config, overrides=(), mastered=0.8):
    with treadle.Run(config, overrides) as run:
        for step in run.steps():
            digits = step.state.setdefault("digits", 1)
            groups = step.sample(sums(digits, run.config.batch.prompts, step.number))
            step.learn(groups)
            if statistics.fmean(episode.reward or 0 for group in groups for episode in group.episodes) >= mastered:
                step.state["digits"] = digits + 1
        return run.finish()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
