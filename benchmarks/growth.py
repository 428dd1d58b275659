"""How a step's time and memory grow with its work and with a run's age, and what Ray adds to it.

Each run has a fresh process, whose first step warms up. Memory is that process's own, or the GPU's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import ours
import psutil
import torch
import transformers
import workloads
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import treadle

SMALL = ["batch.prompts=2", "batch.samples=4", "sampling.max_tokens=32", "sampling.temperature=2"]  # Too hot to stop.


def run(options):
    """Prints each step's metrics, with the most memory that was in use during it."""
    workload, seen = workloads.WORKLOADS["step"], {}
    rows = workloads.rows_of("step", options.prompts, 20, None)

    def watch(log):
        while not time.sleep(0.05):
            used = torch.cuda.memory_reserved() if torch.cuda.is_available() else psutil.Process().memory_info().rss
            done = log.read_bytes().count(b"\n") if log.exists() else 0
            seen[done] = max(used, seen.get(done, 0))

    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=watch, args=[Path(folder, "run/metrics.jsonl")], daemon=True).start()
        lines = treadle.train(ours.configure(workload, options, rows, folder), options.run).metrics
    print(json.dumps([line | {"GiB": seen.get(at, 0) / 2**30} for at, line in enumerate(lines)][1:]))


def measure(options, *overrides):
    command = [sys.executable, __file__, options.prompts, "--model", options.model, "--steps", str(options.steps)]
    return json.loads(subprocess.run([*command, "--run", *overrides], check=True, capture_output=True).stdout)


def show(label, lines, base=None):
    seconds, tokens = (statistics.median(line[key] for line in lines) for key in ("seconds", "completion_tokens"))
    figures = seconds, tokens, max(line["GiB"] for line in lines)
    ratios = "".join(f"{mine / other:>7.2f}" for mine, other in zip(figures, base or (), strict=False))
    print(f"{label:<28}{figures[0]:>8.2f}{figures[1]:>8.0f}{figures[2]:>7.2f}{ratios}", flush=True)
    return figures


def size(options):
    base = show("2 prompts x 4 x 32 tokens", measure(options, *SMALL))
    show("ten times the prompts", measure(options, *SMALL, "batch.prompts=20"), base)
    show("ten times the length", measure(options, *SMALL, "sampling.max_tokens=320"), base)


def age(options):
    """The model is tiny, so that what each step leaves behind would show."""
    with tempfile.TemporaryDirectory() as model:
        shape = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, **shape)).save_pretrained(model)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(model)
        saving = ["checkpoint.keep=2", "checkpoint.every=10", "log.samples=all"]
        lines = measure(options, *SMALL, *saving, f"model={model}", "sampling.max_tokens=8", "steps=500")
    show("steps 451 to 500", lines[-50:], show("steps 51 to 100", lines[49:99]))


def ray(options):
    """The sides take turns, because a machine's speed drifts by more than they differ."""
    lines = {"embedded": [], "ray": []}
    for runtime in ("embedded", "ray", "ray", "embedded") * 2:
        lines[runtime] += measure(options, f"runtime={runtime}")
    base = show("4 x 8 x 64, in one process", lines["embedded"])
    show("on Ray (the driver's memory)", lines["ray"], base)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, age, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of them")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--run", nargs="+", help="train once in this process, with these overrides")
    options = parser.parse_args()
    if options.run:
        sys.exit(run(options))
    transformers.logging.disable_progress_bar()
    print(f"{'':<28}{'seconds':>8}{'tokens':>8}{'GiB':>7}   and each as a ratio")
    for name in options.parts:
        parts[name](options)
