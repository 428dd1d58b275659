"""TRL's and transformers' side of each workload, with the same results as `ours.py`."""

import itertools
import time

import graders
import torch
import workloads
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    StoppingCriteria,
    TrainerCallback,
)
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of continuous batching. Left to itself on a CPU, it sizes its cache by the whole memory.
PAGES = {"page_size": 16, "num_blocks": 1280, "max_batch_tokens": 256} if DEVICE == "cpu" else {}


class Clock(TrainerCallback):
    """Times the steps. It ends the run once `done` says so, and does not count the time which that takes."""

    def __init__(self, done):
        self.seconds, self._done, self._start = [], done, 0.0

    def on_train_begin(self, *_, **__):
        self._start = now()

    def on_step_end(self, args, state, control, model, **_):
        self.seconds.append(now() - self._start)
        control.should_training_stop |= self._done(model, state.global_step)
        self._start = now()


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def make_trainer(workload, options, rows, folder, reward, clock):
    total = workload.prompts * workload.samples
    shared = {
        "output_dir": folder,
        "max_steps": options.steps,
        "seed": workload.seed,
        "model_init_kwargs": {"dtype": options.weights},  # Under bf16, fp32 ones are its master weights.
        "bf16": workload.precision == "bf16",
        "use_cpu": DEVICE == "cpu",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": total // options.micro_batch,
        "max_completion_length": workload.tokens,
        "learning_rate": workload.lr,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
    }

    def rewards(completions, answer, **_):
        return [reward(completion[0]["content"], gold) for completion, gold in zip(completions, answer, strict=True)]

    repeats = workload.samples if workload.teacher else 1  # Its distillation samples a row once.
    drawn = [row for row in workloads.as_drawn(rows, workload.seed) for _ in range(repeats)]
    extras = {"train_dataset": Dataset.from_list(drawn), "callbacks": [clock]}
    if workload.teacher:
        config = DistillationConfig(**shared, beta=1.0, teacher_model_init_kwargs={"dtype": "float32"})
        return DistillationTrainer(options.model, workload.teacher, config, **extras)
    config = GRPOConfig(
        **shared,
        num_generations=workload.samples,
        beta=0,
        disable_dropout=True,
        use_vllm=options.vllm,
        vllm_mode="colocate",
        use_transformers_continuous_batching=options.continuous,
        transformers_continuous_batching_config=PAGES,
    )
    return GRPOTrainer(options.model, rewards, config, **extras)


def train(workload, options, rows, folder, reward=lambda text, _: graders.noise(text), done=lambda *_: False):
    clock, total = Clock(done), workload.prompts * workload.samples
    trainer = make_trainer(workload, options, rows, folder, reward, clock)
    trainer.train()
    tokens = [
        line["completions/mean_length"] * total
        for line in trainer.state.log_history
        if "completions/mean_length" in line
    ]
    return clock.seconds, tokens


def greedy(model, rows, tokens, batch=64):
    tokenizer, replies = AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left"), []
    plain = {"do_sample": False, "repetition_penalty": 1.0, "use_cache": True}
    model.eval()
    for start in range(0, len(rows), batch):
        prompts = [workloads.encode(tokenizer, row["prompt"]) for row in rows[start : start + batch]]
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
        ids = model.generate(**inputs, max_new_tokens=tokens, **plain)
        replies += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    model.train()  # TRL goes by this to tell whose metrics to log.
    return replies


def quickstart(workload, options, rows, folder):
    held_out = workloads.quickstart_rows("test.jsonl")

    def done(model, step):
        if step % workloads.EVAL_EVERY:
            return False
        replies = greedy(model, held_out, workload.tokens)
        scores = [graders.score(reply, row["answer"]) for reply, row in zip(replies, held_out, strict=True)]
        return sum(scores) / len(scores) >= workloads.GOAL

    options.steps = 100
    seconds, tokens = train(workload, options, rows, folder, graders.score, done)
    if len(seconds) == options.steps:
        raise SystemExit("TRL never reached the goal.")
    return seconds, tokens


def curve(workload, options, rows, held_out, rewards, folder):
    replies = {}

    def reward(completion, answer):
        return sum(function(completion, answer) for function in rewards)

    def evaluate(model, step):
        if step % options.every == 0 or step == options.steps:
            replies[step] = greedy(model, held_out, workload.tokens)
        return False

    trainer = make_trainer(workload, options, rows, folder, reward, Clock(evaluate))
    evaluate(trainer.model, 0)
    trainer.train()
    names = {"reward": "reward", "length": "completions/mean_length", "grad_norm": "grad_norm"}
    lines = (line for line in trainer.state.log_history if "reward" in line)
    return replies, [{ours: line[theirs] for ours, theirs in names.items()} for line in lines]


class EachToItsLength(StoppingCriteria):
    def __init__(self, ends):
        self._ends = torch.tensor(ends, device=DEVICE)

    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= self._ends


def generate(workload, options, rows, folder):
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=workload.tokens, pad_token_id=0)
    steps = [workloads.requests(rows, step, tokenizer) for step in range(options.steps)]
    marks = _continuous(model, steps) if options.continuous else _padded(model, tokenizer, steps)
    return [end - start for start, end in itertools.pairwise(marks)], [sum(size for _, size in it) for it in steps]


def _padded(model, tokenizer, steps):
    yield now()
    for requests in steps:
        inputs = tokenizer.pad({"input_ids": [ids for ids, _ in requests]}, return_tensors="pt").to(DEVICE)
        ends = EachToItsLength([inputs["input_ids"].shape[1] + size for _, size in requests])
        model.generate(**inputs, stopping_criteria=[ends])
        yield now()


def _continuous(model, steps):
    settings = ContinuousBatchingConfig(**PAGES)
    with model.continuous_batching_context_manager(
        model.generation_config, continuous_batching_config=settings
    ) as manager:
        yield now()
        for requests in steps:
            for ids, size in requests:
                manager.add_request(ids, max_new_tokens=size, eos_token_id=-1)
            made = sum(len(manager.get_result(timeout=3600).generated_tokens) for _ in requests)
            assert made == sum(size for _, size in requests)
            yield now()
