"""Treadle and TRL side by side, on the workloads of `workloads.py`.

Each side runs in a fresh process. The first step warms up, and the figure is the median of the others, or for the
quickstart the sum of all. Memory is the process's peak and what its children hold of their own, or the GPU's peak.
"""

import argparse
import contextlib
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import torch
import workloads
from transformers import AutoTokenizer

# glibc then keeps freed memory, as Treadle has it do, and TRL spends less time in page faults.
RAISED = {"MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_MMAP_THRESHOLD_": str(1 << 36), "MALLOC_MMAP_MAX_": "0"}


def watch_memory():
    """Returns what gives the peak so far."""
    children = [0]

    def watch():
        while not time.sleep(5):
            with contextlib.suppress(psutil.Error):
                children.append(sum(it.memory_full_info().uss for it in psutil.Process().children(recursive=True)))

    def peak():
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else own + max(children)

    threading.Thread(target=watch, daemon=True).start()
    return peak


def run_side(options):
    (name,), peak = options.workloads, watch_memory()
    side = importlib.import_module(options.side)
    with tempfile.TemporaryDirectory() as folder:
        seconds, tokens = getattr(side, name, side.train)(
            workloads.WORKLOADS[name], options, rows(name, options), folder
        )
    print(json.dumps([seconds, tokens, peak()]))


def rows(name, options):
    return workloads.rows_of(name, options.prompts, options.steps, AutoTokenizer.from_pretrained(options.model))


def measure(label, name, options, *arguments, environment=()):
    command = [sys.executable, __file__, options.prompts, "--model", options.model, "--steps", str(options.steps)]
    done = subprocess.run(
        [*command, "--workloads", name, *arguments], capture_output=True, text=True, env=os.environ | dict(environment)
    )
    if done.returncode:
        print(f"  {label} failed with status {done.returncode}: {done.stderr[-1000:]}", flush=True)
        return float("inf"), 0
    seconds, tokens, peak = json.loads(done.stdout.splitlines()[-1])
    figure = sum(seconds) if name == "quickstart" else statistics.median(seconds[1:])
    each, tokens = " ".join(f"{value:.1f}" for value in seconds), statistics.mean(tokens[1:])
    print(f"  {label:<36}{figure:>8.1f}{peak / 2**30:>7.2f}{tokens:>8.0f}   {each}", flush=True)
    return figure, tokens


def compare(name, options):
    import floor

    workload = workloads.WORKLOADS[name]
    print(f"{workload.title}\n  {'':<36}{'seconds':>8}{'GiB':>7}{'tokens':>8}   each step", flush=True)
    if workload.precision == "bf16" and not (
        torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16")
    ):
        return print("  This machine has no bf16.")
    ours, tokens = measure("Treadle", name, options, "--side", "ours")
    if name != "quickstart":  # There, flat groups are skipped.
        rate = floor.rate(workload.precision)
        least = floor.flops(name, options.model, rows(name, options), tokens) / rate
        print(
            f"  The floor is {least:.1f} s, at {rate / 1e9:.0f} GFLOP/s. Treadle takes {ours / least:.2f} times that."
        )
    return compete(name, options, ours)


def compete(name, options, ours):
    """Each further option of TRL's is tried on top of the best so far."""
    workload, tried = workloads.WORKLOADS[name], []

    def attempt(label, arguments, environment=()):
        seconds, _ = measure(label, name, options, "--side", "theirs", *arguments, environment=environment)
        tried.append((seconds, arguments))
        return seconds

    if name == "generate":
        attempt("generate", [])
    for size in () if name == "generate" else options.micro_batches or workload.micro_batches:
        attempt(f"TRL, micro-batch {size}", ["--micro-batch", str(size)])
    if workload.precision == "fp32" and not workload.teacher:  # In bf16, it would round the master weights.
        attempt("with continuous batching", [*min(tried)[1], "--continuous"])
    best, arguments = min(tried)
    print(f"  Treadle is {best / ours:.1f} times as fast as the best.", flush=True)
    if name == "step":
        raised = attempt("with raised thresholds", arguments, RAISED)
        print(f"  Treadle is {raised / ours:.1f} times as fast as that.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of them")
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4, help="the first of them warms up")
    parser.add_argument("--micro-batches", type=int, nargs="+", help="for TRL to try, in place of each workload's own")
    one = parser.add_argument_group("to run one side of one workload in this process, and print JSON")
    one.add_argument("--side", choices=["ours", "theirs"])
    one.add_argument("--micro-batch", type=int, default=2)
    one.add_argument("--continuous", action="store_true")
    one.add_argument("--overrides", nargs="*", default=[], help="of Treadle's config")
    parser.set_defaults(vllm=False, weights=torch.float32)
    options = parser.parse_args()
    if options.side:
        return run_side(options)
    for name in options.workloads:
        compare(name, options)
    return None


if __name__ == "__main__":
    main()
