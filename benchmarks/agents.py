"""Two ratios for episodes of several turns, each side by side in one run.

Packing: one update on eight-turn episodes as a tree, against a row for each call.
Staleness: episodes a second with an environment of uneven delays, at each `rollout.staleness`.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import treadle
from treadle.algorithms.packing import pack
from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.records import Batch, Turn
from treadle.trainer import scorer
from treadle.trainer.torch.rank import TrainerRank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES, TURNS, PROMPT, REPLY, OBSERVATION = 4, 8, 64, 16, 16


def eight_turn_episodes():
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(100, 10_000) for _ in range(count))

    prompt = tokens(PROMPT)
    for _ in range(EPISODES):
        context = prompt
        for _ in range(TURNS):
            yield (turn := Turn(context, tokens(REPLY), (), (), "stop"))
            context += turn.ids + tokens(OBSERVATION)


def packing(model):
    config = load_config({"model": model, "data": {"train": "unread"}, "rewards": "f1"})
    rank, turns = TrainerRank(trainer_spec(config, 9)), tuple(eight_turn_episodes())
    batch = Batch(turns, {"weight": np.ones(len(turns) * REPLY, np.float32)})

    def seconds(share):
        with mock.patch.object(scorer, "pack", lambda turns, budget, _, elastic: pack(turns, budget, share, elastic)):
            start = time.perf_counter()
            rank.update(batch, lambda scores, _: scores.logprob, 1)
            return time.perf_counter() - start

    seconds(True)
    tree, rows = map(statistics.median, zip(*((seconds(True), seconds(False)) for _ in range(3)), strict=True))
    print(
        f"One update: {tree:.1f} s as a tree, {rows:.1f} s with a row for each call. {rows / tree:.1f} times as fast."
    )


class Uneven:
    """Two turns. Most answers take a moment, and one in eight takes ten seconds."""

    def reset(self, row):
        self.turn, self.row = 0, row["n"]
        return "Say a word."

    async def step(self, reply):
        self.turn += 1
        rng = random.Random(f"{self.row}/{self.turn}/{reply}")
        await asyncio.sleep(10 if rng.random() < 1 / 8 else 0.5)
        return "Another.", rng.random(), self.turn == 2


def staleness(model, steps):
    rates = []
    for ahead in (0, 1, 2):
        with tempfile.TemporaryDirectory() as folder:
            (data := Path(folder, "rows.jsonl")).write_text("".join(json.dumps({"n": n}) + "\n" for n in range(100)))
            config = {
                "model": model,
                "output_dir": f"{folder}/run",
                "steps": steps,
                "data": {"train": data},
                "environment": Uneven,
                "batch": {"prompts": 2, "samples": 4},
                "sampling": {"max_tokens": 4},
                "rollout": {"staleness": ahead},
                "colocate": [],
                "checkpoint": {"keep": 0},
            }
            rates.append(8 * steps / sum(line["seconds"] for line in treadle.train(config).metrics))
        print(
            f"Staleness {ahead}: {rates[-1]:.2f} episodes a second, {rates[-1] / rates[0]:.2f} times staleness 0.",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    packing(options.model)
    staleness(options.model, options.steps)
