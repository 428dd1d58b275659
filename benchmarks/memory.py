"""The peak memory that `treadle plan` predicts for a few runs, against what each then takes."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import graders
import torch
import workloads

import treadle
from treadle.cli.questions import data_files
from treadle.config import load_config
from treadle.launch.plan import make_plan

RUNS = {
    "the quickstart": [],
    "the same, saving at every step": ["checkpoint.every=1"],
    "LoRA and KL, 16 samples of 32 tokens": [
        "train.lora={}",
        "algorithm.kl=0.1",
        "batch.prompts=2",
        "sampling.max_tokens=32",
    ],
    "distilling from 360M": [f"teacher={workloads.TEACHER}", "algorithm=gkd", "batch.samples=2"],
}


def configure(folder, name):
    (data := Path(folder, "train.jsonl")).write_text(data_files()["train.jsonl"])
    config = {"model": workloads.MODEL, "output_dir": f"{folder}/run", "steps": 2, "data": {"train": data}}
    config |= {"rewards": [graders.noise], "batch": {"prompts": 4}, "sampling": {"max_tokens": 8}}
    return load_config(config, RUNS[name])


def measure(name):
    with tempfile.TemporaryDirectory() as folder:
        treadle.train(config := configure(folder, name))
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else resident
        print(json.dumps([make_plan(config)["peak_bytes"], peak]))


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(measure(sys.argv[1]))
    for name in RUNS:
        planned, taken = json.loads(
            subprocess.run([sys.executable, __file__, name], check=True, capture_output=True).stdout
        )
        print(
            f"{name:<40} planned {planned / 2**30:.2f} GiB, took {taken / 2**30:.2f}: {planned / taken - 1:+.0%}",
            flush=True,
        )
