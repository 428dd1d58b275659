"""Held-out GSM8K curves of Treadle and TRL, with the same settings, over several seeds.

For one seed, the sides train on the same prompts in the same order, and differ in their samplers' noise. The reward is
correctness plus the answer's format. Evaluation is greedy, and the same functions grade both sides' replies.

Each side and seed runs in a fresh process and leaves a file, so the same command goes on after an interruption.
"""

import argparse
import importlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import graders
import workloads

from treadle.config.data import DataConfig
from treadle.data.rows import Rows
from treadle.data.survey import understood
from treadle.errors import InputError

SIDES = {"ours": "Treadle", "theirs": "TRL"}
# The system prompt, what follows the question, and the grader. A model too weak for the sums can learn `sentence`.
FORMATS = {
    "boxed": ("Reason step by step.", "Put the final answer in \\boxed{}.", graders.boxed),
    "sentence": ("Be brief.", "Answer in one short sentence.", graders.sentence),
}


def read(file, options):
    (system, instruction, _), rows = FORMATS[options.format], []
    for prompt in understood(Rows([file], data := DataConfig(train=file)), data):
        if not graders.NUMBER.fullmatch(str(prompt.answer)):
            raise InputError(f"{prompt.file}:{prompt.line}: this row's answer is not a number.")
        question = f"{prompt.messages[-1]['content']}\n{instruction}"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        rows.append({"prompt": messages, "answer": str(prompt.answer)})
    return rows


def held_out_rows(options):
    return read(options.held_out, options)[: options.rows]


def training_rows(options, seed):
    """As many as the run draws. Treadle would leave out those that are held out, so neither side gets them."""
    taken, count = {str(row["prompt"]) for row in held_out_rows(options)}, options.steps * options.prompts
    if not (rows := [row for row in read(options.train, options) if str(row["prompt"]) not in taken]):
        raise InputError(f"{options.train}: every prompt is also held out.")
    random.Random(seed).shuffle(rows)
    return list(itertools.islice(itertools.cycle(rows), count))


def result_file(options, side, seed):
    return options.to / f"{SIDES[side].lower()}-{seed}.json"


def workload_of(options, seed):
    sizes = options.prompts, options.samples, options.tokens
    return workloads.Workload("", *sizes, precision=options.precision, lr=options.lr, seed=seed)


def run_side(options):
    (side,), (seed,) = options.sides, options.seeds
    workload, data = workload_of(options, seed), (training_rows(options, seed), held_out_rows(options))
    rewards = [graders.correct, FORMATS[options.format][-1]]
    with tempfile.TemporaryDirectory() as folder:
        replies, steps = importlib.import_module(side).curve(workload, options, *data, rewards, folder)
    (draft := options.to / "draft").write_text(json.dumps({"replies": replies, "steps": steps}))
    draft.replace(result_file(options, side, seed))


def claim_folder(options):
    """Runs with other settings must not be averaged with these."""
    free = ("train", "held_out", "to", "sides", "seeds", "micro_batch", "here")
    settings = {key: value for key, value in vars(options).items() if key not in free}
    data = json.dumps([training_rows(options, 0), held_out_rows(options)])
    settings["data"], file = graders.noise(data), options.to / "settings.json"
    if any(options.to.glob("*-*.json")) and file.exists():
        kept = json.loads(file.read_text())
        if changed := [key for key in settings if settings[key] != kept.get(key)]:
            raise InputError(f"{options.to} has runs with other settings: {', '.join(changed)}. Change --to.")
    options.to.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(settings))


def show(title, runs, curve_of):
    """`curve_of` gives a run's value at each step that has one."""

    def line(label, values, spec=">8.3f"):
        print(f"  {label:<24}" + "".join(format(value, spec) for value in values))

    def summarise(label, curves):
        line(f"{label}, mean", map(statistics.fmean, zip(*curves, strict=True)))
        if len(curves) > 1:
            line("  standard deviation", map(statistics.stdev, zip(*curves, strict=True)))

    print(f"\n{title}")
    line("step", curve_of(next(iter(runs.values()))), ">8")
    curves = {side: {} for side in SIDES}
    for (side, seed), run in runs.items():
        curves[side][seed] = list(curve_of(run).values())
    for side, own in curves.items():
        for seed, values in own.items():
            line(f"{SIDES[side]}, seed {seed}", values)
        if own:
            summarise(SIDES[side], list(own.values()))
    if pairs := [
        (values, curves["theirs"][seed]) for seed, values in curves["ours"].items() if seed in curves["theirs"]
    ]:
        summarise("Treadle less TRL", [[a - b for a, b in zip(*pair, strict=True)] for pair in pairs])


def report(options):
    files = {(side, seed): result_file(options, side, seed) for side in SIDES for seed in options.seeds}
    runs = {key: json.loads(file.read_text()) for key, file in files.items() if file.exists()}
    answers = [row["answer"] for row in held_out_rows(options)]

    def graded(grader):
        return lambda run: {at: statistics.fmean(map(grader, them, answers)) for at, them in run["replies"].items()}

    def in_training(run):
        spans = itertools.pairwise(map(int, run["replies"]))
        return {end: statistics.fmean(line["reward"] for line in run["steps"][start:end]) for start, end in spans}

    show(f"Correct, on {len(answers)} held-out rows", runs, graded(graders.correct))
    show(f"The format `{options.format}`, on the same rows", runs, graded(FORMATS[options.format][-1]))
    show("The reward in training, since the last column", runs, in_training)
    same = sum(len(set(them)) == 1 for them in zip(*(run["replies"]["0"] for run in runs.values()), strict=True))
    print(f"\nBefore training, all {len(runs)} runs gave the same reply to {same} of {len(answers)} rows.")


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("train", help="a file of questions and answers")
    parser.add_argument("held_out", help="another")
    parser.add_argument("--model", default=workloads.MODEL, help="a hub id or a folder")
    parser.add_argument("--format", choices=FORMATS, default="boxed", help="what the prompt asks for")
    parser.add_argument("--steps", type=positive, default=100, help="of each run")
    parser.add_argument("--every", type=positive, default=20, help="steps between evaluations")
    parser.add_argument("--prompts", type=positive, default=8, help="in a step")
    parser.add_argument("--samples", type=positive, default=8, help="of a prompt")
    parser.add_argument("--tokens", type=positive, default=256, help="the most in a reply")
    parser.add_argument("--rows", type=positive, default=256, help="to evaluate on: the first of the held-out file")
    parser.add_argument("--lr", type=float, default=2e-6, help="constant")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the computation")
    parser.add_argument("--micro-batch", type=positive, default=2, help="TRL's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each side runs with each")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="to run")
    parser.add_argument("--to", type=Path, default=Path("runs/curves"), help="the folder of finished runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(vllm=False, continuous=False, weights="float32")
    options = parser.parse_args(arguments)
    if options.prompts * options.samples % options.micro_batch:
        parser.error("--micro-batch must divide --prompts times --samples.")
    return options


def main():
    options = parse(sys.argv[1:])
    if options.here:
        return run_side(options)
    claim_folder(options)
    for seed, side in itertools.product(options.seeds, options.sides):
        if result_file(options, side, seed).exists():
            continue
        log = result_file(options, side, seed).with_suffix(".log")
        print(f"Running {SIDES[side]} with seed {seed}. Its output goes to {log}.", flush=True)
        with log.open("w") as output:
            command = [sys.executable, *sys.argv, "--here", "--sides", side, "--seeds", str(seed)]
            if subprocess.run(command, stdout=output, stderr=output).returncode:
                sys.exit(f"It failed:\n{log.read_text()[-1000:]}")
    return report(options)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"Error: {error}")
