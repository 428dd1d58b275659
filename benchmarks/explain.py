"""Whether `treadle explain` names what wrecked a real run, and leaves healthy ones alone. `make bench-explain` runs it.

It sees only each run's metrics and episodes. The detectors' thresholds were set on seed 100.
"""

import argparse
import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path

import toy
from toy import reward

import treadle
from treadle.runs.explain import explain

HEALTHY = {
    "plain": {},
    "slow": {"optimizer": {"lr": 1e-4}},
    "solved early": {"optimizer": {"lr": 2e-3}, "steps": 50, "eval": {"every": 10}},
    "noisy": {"batch": {"prompts": 2, "samples": 4}, "optimizer": {"lr": 5e-4}},
    "length penalty": {"rewards": [reward("right"), reward("brief", 0.3)]},
    "kl and two updates": {"algorithm": {"kl": 0.05}, "batch": {"prompts": 6, "samples": 6, "updates": 2}},
    "dynamic sampling": {"algorithm": {"dynamic_sampling": True, "redraws": 1}},
}


def wrecked(folder: Path) -> dict[str, tuple[str, dict]]:
    """By cause, the finding that names it, and the settings."""
    mislabelled = {"train": str(folder / "mislabelled.jsonl"), "eval": str(folder / "test.jsonl")}
    quick = {"optimizer": {"lr": 4e-3}, "steps": 24}
    overconfident = {"algorithm": {"name": toy.Overconfident}, "rewards": [reward("hard")], **quick, "steps": 40}
    return {
        "the rate climbs": ("reward_collapse", {"optimizer": {"lr": 0.15, "warmup": 100}, "steps": 40}),
        "a reward for agreeing": ("reward_hacking", {"rewards": [reward("right"), reward("agreeable", 4)], **quick}),
        "a reward for more words": ("runaway_length", {"rewards": [reward("varied")], **quick}),
        "a reward for one word": ("repetition", {"rewards": [reward("emphatic")], **quick, "steps": 30}),
        "an unreachable reward": ("no_signal", {"rewards": [reward("unreachable")], "steps": 10}),
        "an entropy penalty": ("entropy_collapse", overconfident),
        "a drifting engine": ("logprob_gap", {"algorithm": {"name": toy.Drifting}, "steps": 16}),
        "mislabelled rows": ("held_out_drop", {"data": mislabelled, **quick}),
    }


def first_finding(config: dict, run: Path) -> dict | None:
    with contextlib.redirect_stderr(io.StringIO()):
        if not (run / "model").exists():
            treadle.train(config | {"output_dir": str(run)})
    with tempfile.TemporaryDirectory() as blind:
        for name in ("metrics", "eval", "samples", "influential"):
            for log in run.glob(f"{name}.jsonl"):
                shutil.copy(log, blind)
        Path(blind, "run.json").write_text('{"format": 1}')
        return next(iter(explain(Path(blind))["findings"]), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--to", type=Path, default=Path("runs/explain"), help="Finished runs there are kept.")
    arguments = parser.parse_args()
    base = toy.make(arguments.to)
    cases = {name: (None, changes) for name, changes in HEALTHY.items()} | wrecked(arguments.to)
    alarms, named = [], []
    print("| run | seed | wanted | first finding |\n|---|---|---|---|")
    for name, (wanted, changes) in cases.items():
        for seed in arguments.seeds:
            found = first_finding(base | changes | {"seed": seed}, arguments.to / f"{name.replace(' ', '-')}-{seed}")
            (named if wanted else alarms).append(bool(found) and wanted in (None, found["kind"]))
            shown = f"{found['kind']}, step {found['step']}" if found else "none"
            print(f"| {name} | {seed} | {wanted or 'none'} | {shown} |", flush=True)
    print(f"\nNamed in {sum(named)} of {len(named)} wrecked runs. Alarms in {sum(alarms)} of {len(alarms)} healthy.")
    sys.exit(any(alarms) or 12 * sum(named) < 11 * len(named))


if __name__ == "__main__":
    main()
