"""The quickstart with a learning rate that turns ruinous midway, with and without the guard. `make bench-rewind`.

It trains for 10 steps, and then resumes two copies of that run at 100 times the rate. Arguments are config overrides.
"""

import runpy
import shutil
import sys
from pathlib import Path

import treadle

QUICKSTART = Path(__file__).parent.parent / "examples/quickstart"
RUNS = Path("runs/rewind")


def train(name: str, *overrides: str) -> float:
    overrides = (f"output_dir={RUNS / name}", "checkpoint.every=10", *overrides, *sys.argv[1:])
    return treadle.train(QUICKSTART / "config.yaml", overrides).evals[-1]["reward"]


if __name__ == "__main__":
    runpy.run_path(str(QUICKSTART / "make_data.py"))["write"](Path("runs/quickstart-data"))
    scores = {"after 10 steps": train("first-half", "steps=10")}
    for action in ("rewind", "warn"):
        if not (RUNS / action).exists():
            shutil.copytree(RUNS / "first-half", RUNS / action, ignore=lambda at, _: ["model"] * at.endswith("half"))
        scores[action] = train(action, "optimizer.lr=2e-3", "checkpoint.allow_changes=true", f"guard.action={action}")
    print("Held-out reward:", ", ".join(f"{name} {score:.2f}" for name, score in scores.items()))
    sys.exit(not scores["rewind"] > 0.9 >= scores["warn"])
