"""One GPU against its own limits, and against TRL, on random weights in the shapes of Qwen3-0.6B and Qwen3-4B.

Each part runs in a fresh process and prints a line. One that fails says why, and the rest go on.
"""

import argparse
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import floor
import numpy as np
import ours
import torch
from torch.profiler import ProfilerActivity, profile
from workloads import Workload

from treadle.accelerator.device import pick_device, pick_dtype, synchronize
from treadle.cli.arguments import notes_on_stderr
from treadle.config import load_config
from treadle.config.roles import RolloutConfig
from treadle.doctor.models import save_random_model
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.sample import Sample
from treadle.launch.inputs import read_inputs
from treadle.launch.plan import fit, settings
from treadle.launch.plan.sizes import measure, this_machine
from treadle.launch.specs import trainer_spec
from treadle.model.loading import find_model, load_policy
from treadle.records import Batch, Request, Turn
from treadle.trainer.torch.rank import TrainerRank

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES = {
    "0.6B": QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}
TINY = {"vocab_size": 600, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
GROUP = 8
DEVICE = pick_device()
DTYPE = pick_dtype("auto", DEVICE)
PRECISION = "bf16" if DTYPE.itemsize == 2 else "fp32"


def now():
    synchronize(DEVICE)
    return time.perf_counter()


@contextmanager
def profiled(options):
    """With --profile, prints the kernels that took the most time inside."""
    if not options.profile:
        yield
        return
    with profile(activities=[ProfilerActivity.CUDA if DEVICE.type == "cuda" else ProfilerActivity.CPU]) as profiler:
        yield
    kernels = sorted(profiler.key_averages(), key=lambda it: -it.device_time_total)
    print(f"{sum(it.device_time_total for it in kernels) / 1e3:10.1f} ms on the device")
    for it in kernels[:25]:
        print(f"{it.device_time_total / 1e3:10.1f} ms {it.count:7} x {it.key[:150]}")


def model(options, size):
    if not (folder := options.folder / size).exists():
        with DEVICE:
            save_random_model(
                draft := options.folder / "draft", "qwen3", **TINY if options.tiny else SHAPES[size], dtype=DTYPE
            )
        draft.rename(folder)
        torch.cuda.empty_cache()
    return str(folder)


def ids(rng, count):
    return tuple(rng.randrange(1, TINY["vocab_size"]) for _ in range(count))


def bandwidth():
    """Bytes a second, read and written, of the best of several large copies."""
    source = torch.ones(1 << 30 if DEVICE.type == "cuda" else 1 << 26, dtype=torch.uint8, device=DEVICE)
    target, marks = torch.empty_like(source), [now()]
    for _ in range(10):
        target.copy_(source)
        marks.append(now())
    return 2 * source.nbytes / np.diff(marks).min()


def decode(options, size, samples, sharing=1):
    """Whole passes, the host's work included, once every sample is running. `sharing` samples have each prompt."""
    samples, prompt, warm, timed = (2 * sharing, 20, 2, 3) if options.tiny else (samples, 1920, 8, 40)
    rate, rng, source = bandwidth(), random.Random(0), find_model(model(options, size))
    policy, longest = load_policy(source, DTYPE, DEVICE), prompt + 250
    config = RolloutConfig(cache_tokens=samples * longest, max_running=samples)
    scheduler = BuiltinEngine(policy, str, config, longest, None)._scheduler
    prompts = [ids(rng, prompt) for _ in range(samples // sharing)]
    running = [Sample(Request(str(n), prompts[n // sharing], n, longest - prompt)) for n in range(samples)]
    for sample in running:
        scheduler.add(sample)
    while len(running[-1].ids) < warm:
        scheduler.step(0)
    with profiled(options):
        start = now()
        for _ in range(timed):
            assert not scheduler.step(0), "A sample ended early."
        seconds = (now() - start) / timed
    sizes = measure(source)
    own = sum(len(sample.ids) - timed / 2 for sample in running)
    moved = (sizes.parameters + (len(prompts) * prompt + own) * sizes.cached) * DTYPE.itemsize
    return (
        f"{samples} samples at {prompt + own / samples:,.0f} tokens: {seconds * 1e3:.2f} ms a pass, "
        f"{seconds / (moved / rate):.2f} times its {moved / 1e9:.2f} GB over {rate / 1e12:.2f} TB/s"
    )


def rows(options, count):
    rng, length = random.Random(0), 8 if options.tiny else 128
    return [
        {"prompt": [{"role": "user", "content": " ".join(map(str, ids(rng, length)))}], "answer": ""}
        for _ in range(count)
    ]


def update(options):
    """With the optimizer's step. What is computed twice to save memory is not counted as work."""
    prompts, prompt, length = (1, 8, 24) if options.tiny else (4, 128, 4000)
    workload = Workload("", prompts, GROUP, length - prompt, precision=PRECISION)
    side = SimpleNamespace(model=model(options, "4B"), steps=2)
    config = load_config(ours.configure(workload, side, rows(options, prompts), options.folder))
    rate, rng, source = floor.rate(PRECISION), random.Random(0), find_model(config.model)
    with ExitStack() as stack:
        config = fit(config, read_inputs(config, stack), this_machine(config.precision, 1))
    rank = TrainerRank(trainer_spec(config, 2))
    contexts = [ids(rng, prompt) for _ in range(prompts)]
    turns = [Turn(context, ids(rng, workload.tokens), (), (), "stop") for context in contexts for _ in range(GROUP)]

    def timed(some):
        weights, start = np.full(len(some) * workload.tokens, 1e-6, np.float32), now()
        rank.update(Batch(tuple(some), {"weight": weights}), lambda scores, _: scores.logprob, 1)
        return now() - start

    timed(turns[:GROUP])  # This warms up.
    with profiled(options):
        seconds = timed(turns)
    sizes, sampled = measure(source), len(turns) * workload.tokens
    tokens = prompts * prompt + sampled
    attention = length * sizes.shape.num_attention_heads * sizes.shape.head_dim * sizes.layers
    flops = 6 * ((sizes.parameters - sizes.ends + attention) * tokens + sizes.head * sampled)
    return (
        f"{len(turns)} samples of {length:,} tokens: {tokens / seconds:,.0f} tokens a second, "
        f"{flops / seconds / rate:.0%} of {rate / 1e12:.3g} TFLOP/s, with {json.dumps(settings(config) | rank.facts())}"
    )


def grpo(options, side, vllm=False):
    """The second of two steps. TRL's own generation takes so long that it warms up on a short one instead."""
    if vllm and not importlib.util.find_spec("vllm"):
        return "skipped: vLLM is not installed"
    prompts, tokens = (1, 4) if options.tiny else (32, 1024)
    side_options = SimpleNamespace(model=model(options, "0.6B"), overrides=[], micro_batch=GROUP, continuous=False)
    side_options.vllm, side_options.weights = vllm, DTYPE
    for length, side_options.steps in [(tokens, 2)] if side == "ours" or vllm else [(4, 1), (tokens, 1)]:
        workload = Workload("", prompts, GROUP, length, precision=PRECISION)
        with tempfile.TemporaryDirectory() as folder:
            seconds, sampled = importlib.import_module(side).train(
                workload, side_options, rows(options, 2 * prompts), folder
            )
    line, kept = (
        f"{prompts} x {GROUP} x {tokens:,}: {seconds[-1]:.1f} s for {sampled[-1]:,.0f} tokens",
        options.folder / "ours",
    )
    if side == "ours":
        kept.write_text(str(seconds[-1]))
    return line + (
        f", {seconds[-1] / float(kept.read_text()):.1f} times Treadle's" if kept.exists() and side != "ours" else ""
    )


PARTS = {
    "decode-0.6B": lambda options: decode(options, "0.6B", 256),
    "grpo": lambda options: grpo(options, "ours"),
    "decode-4B": lambda options: decode(options, "4B", 128),
    "update-4B": update,
    "grpo-trl": lambda options: grpo(options, "theirs"),
    "decode-0.6B-shared": lambda options: decode(options, "0.6B", 256, sharing=GROUP),
    "grpo-trl-vllm": lambda options: grpo(options, "theirs", vllm=True),
}


def run_part(name, options):
    command = [sys.executable, __file__, name, "--folder", options.folder]
    command += [f"--{flag}" for flag in ("tiny", "profile") if getattr(options, flag)]
    start = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=options.seconds)
    except subprocess.TimeoutExpired:
        print(f"{name}: failed: it did not finish within {options.seconds} s", flush=True)
        return False
    result = f"failed:\n{done.stderr[-1500:]}" if done.returncode else done.stdout.splitlines()[-1]
    notes = dict.fromkeys(f"\n  {line}" for line in done.stderr.splitlines() if line.startswith("Note: "))
    print(f"{name} ({time.monotonic() - start:.0f} s): {result}{''.join(notes)}", flush=True)
    if options.profile:
        print(*done.stdout.splitlines()[:-1], sep="\n", flush=True)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="rehearse on toy sizes, whose figures mean nothing")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a pass or an update, by their time")
    parser.add_argument("--seconds", type=int, default=240, help="for each part")
    parser.add_argument("--folder", type=Path, help="run one part in this process, and keep its models here")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if DEVICE.type != "cuda" and not options.tiny:
        parser.error("there is no GPU. Rehearse with --tiny")
    if options.folder:
        with notes_on_stderr():
            return print(PARTS[options.parts[0]](options))
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        passed = [run_part(name, options) for name in options.parts or PARTS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
