"""Stop once the held-out reward has not improved for some evaluations. It needs `data.eval` and `eval.every`.

python examples/loops/early_stopping.py CONFIG [key=value ...]
"""

import sys

import treadle


def main(config, overrides=(), patience=3):
    with treadle.Run(config, overrides) as run:
        for step in run.steps():
            rewards = [line["reward"] for line in run.evals]  # They outlive a resume.
            if len(rewards) > patience and max(rewards[-patience:]) <= max(rewards[:-patience]):
                break
            step.learn(step.sample())
        return run.finish()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
