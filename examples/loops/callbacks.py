"""Callbacks are lines in your own loop. This one prints the loss and the best reward of each step.

python examples/loops/callbacks.py CONFIG [key=value ...]
"""

import sys

import treadle


def show_best(step, groups, outcome):
    scored = [(group, episode) for group in groups for episode in group.episodes if episode.reward is not None]
    if scored:
        group, best = max(scored, key=lambda pair: pair[1].reward)
        loss = outcome.metrics["loss"]
        print(f"step {step.number}: loss {loss:.3g}, best reward {best.reward:.3g}, on line {group.prompt.line}")


def main(config, overrides=(), callbacks=(show_best,)):
    with treadle.Run(config, overrides) as run:
        for step in run.steps():
            groups = step.sample()
            outcome = step.learn(groups)
            for callback in callbacks:
                callback(step, groups, outcome)
        return run.finish()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
