"""One GRPO step in Treadle and in TRL's GRPOTrainer, side by side, in fp32.

Each side runs in a fresh process, on the same prompts in the same order. The first step warms up, and the figure is the
median of the others. Memory is the peak resident size of the process, plus that of any workers it starts.
"""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS = 4, 8, 64


def noise(completion):
    """A reward that differs within every group, so that neither side can skip any work."""
    return zlib.crc32(completion.encode()) / 2**32


def memory():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak + sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def run_treadle(options, folder):
    import treadle

    config = {
        "model": options.model,
        "output_dir": folder,
        "steps": options.steps,
        "precision": "fp32",
        "data": {"train": options.prompts},
        "rewards": [noise],
        "batch": {"prompts": PROMPTS, "samples": SAMPLES},
        "sampling": {"max_tokens": NEW_TOKENS},
        "checkpoint": {"keep": 0},  # TRL saves nothing either.
    }
    with treadle.Run(config) as run:
        lines = run.train().metrics
        assert not any(line["flat_groups"] for line in lines), "A flat group would let Treadle skip work."
        return [line["seconds"] for line in lines], [line["completion_tokens"] for line in lines], memory()


def treadles_prompts(options):
    from treadle.config.schema import Columns
    from treadle.data.layouts import understand
    from treadle.data.prompts import Shuffled

    draw = Shuffled([understand(row, Columns(), None)[0] for _, row in read_rows(Path(options.prompts))], seed=0)
    return [draw(number) for number in range(options.steps * PROMPTS)]


def run_trl(options, folder):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks, tokens = [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    def reward(completions, completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return [noise(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(
        output_dir=folder,
        max_steps=options.steps,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        per_device_train_batch_size=options.micro_batches[0],
        gradient_accumulation_steps=PROMPTS * SAMPLES // options.micro_batches[0],
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        beta=0.0,
        learning_rate=1e-6,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([{"prompt": messages} for messages in treadles_prompts(options)])
    GRPOTrainer(options.model, reward, config, train_dataset=data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(marks)], tokens, memory()


def measure(label, options, *arguments):
    command = [sys.executable, __file__, options.prompts, "--model", options.model, "--steps", str(options.steps)]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stderr[-4000:]}")
    seconds, tokens, peak = json.loads(done.stdout.splitlines()[-1])
    median, each = statistics.median(seconds[1:]), " ".join(f"{value:.1f}" for value in seconds[1:])
    print(f"{label:<22}{median:>10.1f}{peak / 2**30:>10.2f}{statistics.mean(tokens[1:]):>10.0f}   {each}", flush=True)
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSONL file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4, help="the first of them warms up")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8, 16], help="the ones that TRL tries")
    parser.add_argument("--side", choices=["treadle", "trl"], help="run one side in this process, and print JSON")
    options = parser.parse_args()
    if options.side:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"treadle": run_treadle, "trl": run_trl}[options.side](options, folder)))
        return
    print(f"{options.model}: {PROMPTS} prompts x {SAMPLES} samples x {NEW_TOKENS} tokens")
    print(f"{'':<22}{'s a step':>10}{'peak GiB':>10}{'tokens':>10}   each step")
    ours = measure("Treadle", options, "--side", "treadle")
    theirs = [
        measure(f"TRL, micro-batch {size}", options, "--side", "trl", "--micro-batches", str(size))
        for size in options.micro_batches
    ]
    print(f"Treadle is {min(theirs) / ours:.1f} times as fast as TRL at its best.")


if __name__ == "__main__":
    main()
