"""An algorithm that drives its own rollouts: a prompt whose samples all scored the same is sampled again.

python examples/loops/second_chance.py CONFIG [key=value ...]
"""

import sys
from dataclasses import replace

import treadle


def main(config, overrides=(), tries=3):
    with treadle.Run(config, overrides) as run:
        for step in run.steps():
            groups = step.sample()
            for _ in range(tries - 1):
                flat = [group for group in groups if group.flat]
                again = step.sample([group.prompt for group in flat])
                groups = [group for group in groups if not group.flat]
                for old, new in zip(flat, again, strict=True):
                    groups.append(replace(old, episodes=old.episodes + new.episodes))
            step.learn(groups)
        return run.finish()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
