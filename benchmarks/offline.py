"""SFT and DPO beside TRL, on rows made of a file's questions and worked answers, such as GSM8K's.

Each side runs in a fresh process, on the same rows in the same order. The first step warms up, and the figure is the
mean of the others. TRL tries each of its options that can save time or memory.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from step import watch_memory

ROWS = {"sft": 8, "dpo": 4}  # In a step.
TITLES = {"sft": "SFT, 8 chats of 1 to 4 exchanges", "dpo": "DPO, 4 pairs of short replies to about 700 tokens"}
TRIED = {
    "sft": [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 1, "loss_type": "nll"},
        {"per_device_train_batch_size": 1, "gradient_checkpointing": True},
        {"per_device_train_batch_size": 4},
        {"per_device_train_batch_size": 2, "padding_free": True},
    ],
    "dpo": [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 1, "gradient_checkpointing": True},
        # One pair at a time already takes 10 GiB.
    ],
}


def rows_of(name, options):
    solved = (json.loads(line) for line in Path(options.file).read_text().splitlines())
    rng = random.Random(0)

    def talk(exchanges):
        rows = (next(solved) for _ in range(exchanges))
        return [
            {"role": role, "content": row[key]}
            for row in rows
            for role, key in (("user", "question"), ("assistant", "answer"))
        ]

    def pair():
        *prompt, chosen = talk(5)
        return {"prompt": prompt, "chosen": [chosen], "rejected": talk(1)[1:]}

    count = ROWS[name] * options.steps
    return [{"messages": talk(rng.choice([1, 1, 1, 2, 2, 4]))} if name == "sft" else pair() for _ in range(count)]


def ours(name, options, folder):
    from ours import write

    import treadle

    config = {
        "model": options.model,
        "output_dir": f"{folder}/run",
        "algorithm": name,
        "steps": options.steps,
        "precision": "fp32",
        "data": {"train": write(Path(folder, "train.jsonl"), rows_of(name, options))},
        "batch": {"prompts": ROWS[name]},
        "checkpoint": {"keep": 0},
    }
    lines = treadle.train(config, options.overrides).metrics
    return [line["seconds"] for line in lines], lines[0]["loss"]


def theirs(name, options, folder):
    import trl
    from datasets import Dataset
    from theirs import DEVICE, Clock

    clock, tried = Clock(lambda *_: False), json.loads(options.trl)
    settings = {
        "output_dir": folder,
        "max_steps": options.steps,
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
        "gradient_checkpointing": False,
        "gradient_accumulation_steps": ROWS[name] // tried["per_device_train_batch_size"],
        "max_length": None,
        "learning_rate": 1e-6,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
    } | tried
    given = {"train_dataset": Dataset.from_list(workloads.as_drawn(rows_of(name, options))), "callbacks": [clock]}
    if name == "sft":
        trainer = trl.SFTTrainer(options.model, trl.SFTConfig(**settings, assistant_only_loss=True), **given)
    else:
        trainer = trl.DPOTrainer(options.model, args=trl.DPOConfig(**settings), **given)
    trainer.train()
    return clock.seconds, trainer.state.log_history[0]["loss"]


def measure(label, name, *arguments):
    command = [sys.executable, *sys.argv, "--workloads", name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"  {label} failed with status {done.returncode}: {done.stderr[-500:]}", flush=True)
        return float("inf"), float("inf")
    seconds, loss, peak = json.loads(done.stdout.splitlines()[-1])
    print(f"  {statistics.fmean(seconds[1:]):>7.1f}{peak / 2**30:>7.2f}{loss:>12.4f}   {label}", flush=True)
    return statistics.fmean(seconds[1:]), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="JSONL, with `question` and `answer`")
    parser.add_argument("--workloads", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=3, help="the first of them warms up")
    parser.add_argument("--overrides", nargs="*", default=[], help="of Treadle's config")
    one = parser.add_argument_group("to run one side of one workload in this process, and print JSON")
    one.add_argument("--side", choices=["ours", "theirs"])
    one.add_argument("--trl", help="its options, as JSON")
    options = parser.parse_args()
    if options.side:
        peak = watch_memory()
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps([*globals()[options.side](options.workloads[0], options, folder), peak()]))
        return
    for name in options.workloads:
        print(f"{TITLES[name]}\n  seconds    GiB  first loss", flush=True)
        seconds, peak = measure("Treadle", name, "--side", "ours")
        tried = [measure(f"TRL, {it}", name, "--side", "theirs", "--trl", it) for it in map(json.dumps, TRIED[name])]
        (fastest, its_peak), leanest = min(tried), min(peak for _, peak in tried)
        frugal = [
            "--side",
            "ours",
            "--overrides",
            "train.activation_checkpointing=true",
            "train.micro_batch_tokens=512",
        ]
        least = measure("Treadle, with activation checkpointing", name, *frugal)[1] if peak > leanest else peak
        print(f"  Treadle is {fastest / seconds:.2f} times as fast as the best.")
        print(f"  It takes {peak / its_peak:.2f} times its memory, and leanest against leanest {least / leanest:.2f}.")


if __name__ == "__main__":
    main()
