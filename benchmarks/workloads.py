"""What `step.py` measures. Every side gets the same prompts, in the same order."""

import json
import random
from dataclasses import dataclass

from treadle.cli.questions import data_files
from treadle.config.data import DataConfig
from treadle.data.rows import Rows, permutation
from treadle.data.survey import understood

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GOAL, EVAL_EVERY = 0.9, 2  # Of the quickstart: the held-out reward to reach, and the steps between looks at it.


@dataclass(frozen=True)
class Workload:
    title: str
    prompts: int = 4
    samples: int = 8
    tokens: int = 64
    prompt_tokens: int | None = None  # To make prompts this long by joining questions.
    precision: str = "fp32"
    teacher: str | None = None
    lr: float = 1e-6
    seed: int = 0
    micro_batches: tuple[int, ...] = (4, 16)  # The ones that TRL tries.


WORKLOADS = {
    "step": Workload("GRPO, 4 prompts x 8 samples x 64 tokens", micro_batches=(2, 16)),
    "bf16": Workload("the same in bf16", precision="bf16"),
    "long": Workload("GRPO, 2 prompts of 1,000 tokens x 8 x 32", 2, 8, 32, prompt_tokens=1000, micro_batches=(2,)),
    "distil": Workload("on-policy distillation, 4 x 8 x 64", teacher=TEACHER),
    "quickstart": Workload("the quickstart, to 90% held out", tokens=8, lr=2e-5, micro_batches=(8, 32)),
    "generate": Workload("generation alone, 4 prompts x 8 x 8 to 128 tokens", tokens=128),
}


def rows_of(name, file, steps, tokenizer):
    """In the order of the file that Treadle is given. Each has `prompt`, as messages, and `answer`."""
    workload = WORKLOADS[name]
    if name == "quickstart":
        return quickstart_rows("train.jsonl")
    found = understood(Rows([file], data := DataConfig(train=file)), data)
    rows = []
    while len(rows) < steps * workload.prompts:
        messages = next(found).messages
        while (wanted := workload.prompt_tokens) and len(ids := tokenizer.encode(messages[-1]["content"])) < wanted:
            messages[-1]["content"] += " " + next(found).messages[-1]["content"]
        if wanted:
            template = len(encode(tokenizer, [{"role": "user", "content": ""}]))
            messages = [{"role": "user", "content": tokenizer.decode(ids[: wanted - template])}]
        rows.append({"prompt": messages, "answer": ""})
    return rows


def quickstart_rows(file):
    system = {"role": "system", "content": "Answer in one word."}
    rows = map(json.loads, data_files()[file].splitlines())
    return [{"prompt": [system, *row["messages"]], "answer": row["answer"]} for row in rows]


def as_drawn(rows, seed=0):
    """Treadle's first epoch."""
    return [rows[at] for at in permutation(len(rows), seed, 0)]


def encode(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def requests(rows, step, tokenizer):
    """For generation alone: each is a prompt's ids, and exactly how many tokens to sample. Most are short."""
    workload, rng = WORKLOADS["generate"], random.Random(step)
    prompts = [encode(tokenizer, row["prompt"]) for row in rows[step * workload.prompts :][: workload.prompts]]
    return [(ids, round(8 * (workload.tokens / 8) ** rng.random())) for ids in prompts for _ in range(workload.samples)]
