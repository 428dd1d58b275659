"""Treadle's side of each workload. Each that is timed gives the seconds and the sampled tokens of every step."""

import asyncio
import json
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import graders
import workloads

import treadle
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import load_config
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.launch.specs import model_spec
from treadle.model.loading import find_model
from treadle.records import Request
from treadle.system.threads import Background
from treadle.trainer.torch.rank import load_frozen


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def configure(workload, options, rows, folder):
    learns = {"teacher": workload.teacher, "algorithm": {"name": "gkd", "beta": 1}} if workload.teacher else {}
    return {
        "model": options.model,
        "output_dir": f"{folder}/run",
        "steps": options.steps,
        "seed": workload.seed,
        "precision": workload.precision,
        "data": {"train": write(Path(folder, "train.jsonl"), rows)},
        "batch": {"prompts": workload.prompts, "samples": workload.samples},
        "sampling": {"max_tokens": workload.tokens},
        "optimizer": {"lr": workload.lr},
        "checkpoint": {"keep": 0},  # TRL saves nothing either.
        **(learns or {"rewards": [graders.noise]}),
    }


def train(workload, options, rows, folder):
    lines = treadle.train(configure(workload, options, rows, folder), options.overrides).metrics
    assert workload.teacher or not any(line["flat_groups"] for line in lines), "A flat group would be skipped."
    return [line["seconds"] for line in lines], [line["completion_tokens"] for line in lines]


def quickstart(workload, options, rows, folder):
    """Up to the first evaluation that reaches the goal. Evaluating is not timed."""
    config = configure(workload, options, rows, folder) | {"rewards": [graders.score]}
    config["data"]["eval"] = write(Path(folder, "test.jsonl"), workloads.quickstart_rows("test.jsonl"))
    for steps in range(workloads.EVAL_EVERY, 100, workloads.EVAL_EVERY * 4):
        settings = [
            f"steps={steps + workloads.EVAL_EVERY * 3}",
            f"eval.every={workloads.EVAL_EVERY}",
            "checkpoint.keep=1",
        ]
        result = treadle.train(config, settings)
        if reached := [line["step"] for line in result.evals if line["reward"] >= workloads.GOAL]:
            lines = result.metrics[: reached[0]]
            return [line["seconds"] for line in lines], [line["completion_tokens"] for line in lines]
    raise SystemExit("Treadle never reached the goal.")


def curve(workload, options, rows, held_out, rewards, folder):
    """The greedy replies to `held_out` at each evaluation, and the metrics of each step."""
    config = configure(workload, options, rows, folder)
    config["data"]["eval"] = write(Path(folder, "test.jsonl"), held_out)
    config |= {"rewards": rewards, "eval": {"every": options.every}, "log": {"samples": "all"}}
    result, replies = treadle.train(config), defaultdict(list)
    samples = map(json.loads, (result.output_dir / "eval_samples.jsonl").read_text().split("\n")[:-1])
    for sample in sorted(samples, key=lambda sample: (sample["step"], sample["group"])):
        replies[sample["step"]].append(sample["completion"])
    return replies, [{key: line[key] for key in ("reward", "length", "grad_norm")} for line in result.metrics]


def generate(workload, options, rows, folder):
    config, source = load_config(configure(workload, options, rows, folder)), find_model(options.model)
    policy, decode = (
        load_frozen(model_spec(config, "train"), config.train).policy,
        ChatTokenizer(source.tokenizer, config.data).verbatim,
    )

    async def sample(step):
        await engine.flush()
        asked = enumerate(workloads.requests(rows, step, source.tokenizer))
        return await asyncio.gather(
            *(engine.generate(Request(str(n), tuple(ids), n, size)) for n, (ids, size) in asked)
        )

    seconds, tokens = [], []
    with closing(Background()) as background:
        engine = BuiltinEngine(policy, decode, config.rollout, source.context, background)
        for step in range(options.steps):
            start = time.perf_counter()
            tokens.append(sum(len(turn.ids) for turn in background.run(sample(step))))
            seconds.append(time.perf_counter() - start)
    return seconds, tokens
