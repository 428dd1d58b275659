"""Models with random weights, and a tokenizer made on the spot in which each id's word is its number."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 600
SHAPE: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Between them: grouped queries, normed keys, experts, windows, soft caps, sinks and linear attention.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 1e-3, **_LINEAR},
}


def tiny_model(folder: Path, family: str) -> str:
    if not (folder / family).exists():
        save_random_model(folder / family, family, **SHAPE, **FAMILIES[family], initializer_range=0.1)
    return str(folder / family)


def save_random_model(folder: Path, family: str, **shape: Any) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **shape, bos_token_id=None, eos_token_id=0, pad_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)


def save_tokenizer(folder: Path, size: int) -> None:
    words = ["</s>", *map(str, range(1, size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def stock_logprobs(model: Any, context: tuple[int, ...], ids: tuple[int, ...], temperature: float) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([context + ids]), use_cache=False).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(ids)), list(ids)]


def stock_model(folder: str) -> Any:
    """The oracle: transformers' own forward pass, in fp32 on the CPU."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def random_ids(rng: random.Random, count: int) -> tuple[int, ...]:
    return tuple(rng.randrange(1, VOCABULARY) for _ in range(count))


def tiny_run(folder: Path, name: str) -> dict[str, Any]:
    """The config of a run that learns to say even numbers."""
    rng = random.Random(0)
    rows = [{"question": " ".join(map(str, random_ids(rng, 5)))} for _ in range(8)]
    data = folder / "train.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": tiny_model(folder, "qwen3"),
        "output_dir": str(folder / name),
        "data": {"train": str(data)},
        "rewards": [lambda completion: sum(word[-1] in "02468" for word in completion.split()) / 8],
        "batch": {"prompts": 4, "samples": 8},
        "sampling": {"max_tokens": 8},
        "optimizer": {"lr": 1e-2},
    }
