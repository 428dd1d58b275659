"""Trains on FrozenLake with each kind of credit, and prints the share of games won. Arguments are overrides."""

import statistics
import sys
from pathlib import Path

import treadle

CREDIT = {"episode": ["algorithm={credit: episode}"], "turn": []}

if __name__ == "__main__":
    won = {}
    for name, overrides in CREDIT.items():
        overrides = [f"output_dir=runs/frozen-lake-{name}", *sys.argv[1:], *overrides]
        metrics = treadle.train(Path(__file__).with_name("config.yaml"), overrides).metrics
        won[name] = [line["environment/won"] for line in metrics]
    print(f"{'steps':>8}", *(f"{name:>8}" for name in won))
    for start in range(0, len(metrics), 5):
        shares = (f"{statistics.fmean(it[start : start + 5]):8.0%}" for it in won.values())
        print(f"{f'{start + 1}-{min(start + 5, len(metrics))}':>8}", *shares)
