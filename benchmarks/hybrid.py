"""One update of a tiny Qwen3.5 on groups with long prompts: packed as trees, against the plain path's row a sample."""

import random
import statistics
import tempfile
import time
from unittest import mock

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.records import Batch, Turn
from treadle.trainer.torch.rank import TrainerRank

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, SAMPLES, PROMPT, REPLY, VOCABULARY = 2, 8, 1000, 64, 2048
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,  # Three of linear attention, and then one of full attention.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def turns():
    rng = random.Random(0)
    for _ in range(GROUPS):
        prompt = tuple(rng.choices(range(VOCABULARY), k=PROMPT))
        for _ in range(SAMPLES):
            yield Turn(prompt, tuple(rng.choices(range(VOCABULARY), k=REPLY)), (), (), "stop")


def main(folder):
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SHAPE)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    spec = trainer_spec(load_config({"model": folder, "data": {"train": "unread"}, "rewards": "f1"}), 9)
    fast = TrainerRank(spec)
    with mock.patch("treadle.model.policy._declared_obstacle", lambda _: "this benchmark says so"):
        plain = TrainerRank(spec)
    batch = Batch(tuple(turns()), {"weight": np.ones(GROUPS * SAMPLES * REPLY, np.float32)})

    def seconds(rank):
        start = time.perf_counter()
        rank.update(batch, lambda scores, _: scores.logprob, 1)
        return time.perf_counter() - start

    pairs = [(seconds(fast), seconds(plain)) for _ in range(6)][1:]
    tree, rows = map(statistics.median, zip(*pairs, strict=True))
    print(f"One update: {tree:.2f} s as trees, {rows:.2f} s on the plain path. {rows / tree:.1f} times as fast.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
