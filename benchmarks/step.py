"""Treadle beside TRL, llama.cpp or an earlier commit of its own, on the workloads of `workloads.py`.

Each side runs in a fresh process. The first step warms up, and the figure is the median of the others, or for the
quickstart the sum of all. Memory is the process's peak and what its children hold of their own, or the GPU's peak.
Earlier commits run in turns with today's, since they differ by less than a shared machine does from minute to minute.
"""

import argparse
import contextlib
import importlib
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import workloads
from transformers import AutoTokenizer
from turns import run_in_turns

ROOT = Path(__file__).resolve().parent.parent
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


def command(name, options, *arguments, environment=(), script=__file__):
    common = [sys.executable, script, options.prompts, "--model", options.model, "--steps", str(options.steps)]
    return [*common, "--workloads", name, *arguments], os.environ | dict(environment)


def measure(name, commands):
    """Of each label's command, the figure and the tokens. A GPU's work cannot be paused, so there none takes turns."""
    if len(commands) > 1 and not torch.cuda.is_available():
        results, share = run_in_turns(commands.values()), 1 / len(commands)
    else:
        results = [subprocess.run(it, capture_output=True, text=True, env=env) for it, env in commands.values()]
        share = 1
    return [report(label, name, done, share) for label, done in zip(commands, results, strict=True)]


def report(label, name, done, share):
    if done.returncode:
        print(f"  {label} failed with status {done.returncode}: {done.stderr[-1000:]}", flush=True)
        return math.inf, 0
    seconds, tokens, peak = json.loads(done.stdout.splitlines()[-1])
    return show(label, name, [share * value for value in seconds], tokens, peak)


def show(label, name, seconds, tokens, peak):
    figure = sum(seconds) if name == "quickstart" else statistics.median(seconds[1:])
    each, tokens = " ".join(f"{value:.1f}" for value in seconds), statistics.mean(tokens[1:])
    print(f"  {label:<36}{figure:>8.1f}{peak / 2**30:>7.2f}{tokens:>8.0f}   {each}", flush=True)
    return figure, tokens


def show_ratio(ours, other, what):
    if math.isfinite(ours) and math.isfinite(other):
        print(f"  Treadle is {other / ours:.2f} times as fast as {what}.", flush=True)


def compare(name, options, commits):
    workload = workloads.WORKLOADS[name]
    print(f"{workload.title}\n  {'':<36}{'seconds':>8}{'GiB':>7}{'tokens':>8}   each step", flush=True)
    if workload.precision == "bf16" and not (
        torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16")
    ):
        print("  This machine has no bf16.")
        return
    ours = measure_ours(name, options, commits) if "ours" in options.sides else math.inf
    if "llama.cpp" in options.sides and name == "generate":
        compete_with_llama_cpp(options, ours)
    if "theirs" in options.sides:
        compete(name, options, ours)


def measure_ours(name, options, commits):
    import floor

    commands = {"Treadle": command(name, options, "--side", "ours")}
    for commit, tree in commits.items():
        own = {"script": tree / "benchmarks/step.py", "environment": {"PYTHONPATH": str(tree / "src")}}
        commands[f"Treadle at {commit}"] = command(name, options, "--side", "ours", **own)
    precision = workloads.WORKLOADS[name].precision
    rate_before = floor.rate(precision)
    (ours, tokens), *earlier = measure(name, commands)
    for commit, (seconds, _) in zip(commits, earlier, strict=True):
        show_ratio(ours, seconds, commit)
    if name != "quickstart" and tokens:  # There, flat groups are skipped.
        rate = max(rate_before, floor.rate(precision))  # A busy moment would raise the floor, and flatter us.
        least = floor.flops(name, options.model, rows(name, options), tokens) / rate
        print(
            f"  The floor is {least:.1f} s, at {rate / 1e9:.0f} GFLOP/s. Treadle takes {ours / least:.2f} times that."
        )
    return ours


def extract(commit, folder):
    """The package and the benchmarks as they were then. They run on today's libraries."""
    command = ["git", "archive", "--end-of-options", commit, "src", "benchmarks"]
    if (archive := subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)).returncode:
        sys.exit(f"--against {commit}: this is no commit that has Treadle's benchmarks.")
    tree = Path(tempfile.mkdtemp(dir=folder))
    subprocess.run(["tar", "-x", "-f", "-", "-C", tree], input=archive.stdout, check=True)
    return tree


def compete_with_llama_cpp(options, ours):
    """Flash attention is tried on top of the better cache, although it rounds keys and values to fp16."""
    from llama_server import LlamaCpp

    with tempfile.TemporaryDirectory() as folder:
        side, tried = LlamaCpp(options, rows("generate", options), folder), []
        print(f"  llama.cpp's greedy tokens are transformers'. Its build has {', '.join(side.build())}.", flush=True)
        if torch.cpu.get_capabilities().get("avx2") and "AVX2" not in side.build():
            print("  It leaves this CPU's AVX2 unused, so a native build will be faster. Name one with --llama-server.")

        def attempt(label, cache, flash="off"):
            tried.append((show(label, "generate", *side.generate([cache, "--flash-attn", flash]))[0], cache))

        attempt("llama.cpp, a unified cache", "--kv-unified")
        attempt("llama.cpp, a cache for each slot", "--no-kv-unified")
        attempt("with flash attention", min(tried)[1], "on")
    show_ratio(ours, min(tried)[0], "llama.cpp's best")


def compete(name, options, ours):
    """Each further option of TRL's is tried on top of the best so far."""
    workload, tried = workloads.WORKLOADS[name], []

    def attempt(label, arguments, environment=()):
        theirs = command(name, options, "--side", "theirs", *arguments, environment=environment)
        ((seconds, _),) = measure(name, {label: theirs})
        tried.append((seconds, arguments))
        return seconds

    if name == "generate":
        attempt("generate", [])
    for size in () if name == "generate" else options.micro_batches or workload.micro_batches:
        attempt(f"TRL, micro-batch {size}", ["--micro-batch", str(size)])
    if workload.precision == "fp32" and not workload.teacher:  # In bf16, it would round the master weights.
        attempt("with continuous batching", [*min(tried)[1], "--continuous"])
    best, arguments = min(tried)
    show_ratio(ours, best, "the best")
    if name == "step":
        show_ratio(ours, attempt("with raised thresholds", arguments, RAISED), "that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of them")
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4, help="the first of them warms up")
    parser.add_argument("--micro-batches", type=int, nargs="+", help="for TRL to try, in place of each workload's own")
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=["ours", "theirs", "llama.cpp"],
        default=["ours", "theirs"],
        help="theirs is TRL or transformers, and llama.cpp runs only `generate`",
    )
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="also run Treadle as it was then")
    parser.add_argument("--llama-server", default=ROOT / ".engines/llama.cpp/bin/llama-server", help="its program")
    one = parser.add_argument_group("to run one side of one workload in this process, and print JSON")
    one.add_argument("--side", choices=["ours", "theirs"])
    one.add_argument("--micro-batch", type=int, default=2)
    one.add_argument("--continuous", action="store_true")
    one.add_argument("--overrides", nargs="*", default=[], help="of Treadle's config")
    parser.set_defaults(vllm=False, weights=torch.float32)
    options = parser.parse_args()
    if options.side:
        return run_side(options)
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first only warms up.")
    if options.against and "ours" not in options.sides:
        parser.error("--against needs the side `ours`, to compare with.")
    if "llama.cpp" in options.sides and "generate" not in options.workloads:
        parser.error("llama.cpp runs only the workload `generate`.")
    if "llama.cpp" in options.sides and not shutil.which(options.llama_server):
        parser.error(f"There is no {options.llama_server}. Run `make bench-llama`, or name it with --llama-server.")
    with tempfile.TemporaryDirectory() as folder:
        commits = {commit: extract(commit, folder) for commit in options.against}
        for name in options.workloads:
            compare(name, options, commits)
    return None


if __name__ == "__main__":
    main()
