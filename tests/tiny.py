"""Tiny random models and a tokenizer for them, and the oracle: stock transformers, one sample at a time."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from treadle.records import Turn

CPU = torch.device("cpu")
BOS, EOS, VOCABULARY = 1, 2, 272  # The head is wider than the tokenizer, as real ones are.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # Large enough that attending to a wrong token shows.
}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
FAST = {
    "llama": _SHAPE | {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen3": _SHAPE,
    "qwen3_moe": _SHAPE | _EXPERTS,
    "gemma3_text": _SHAPE | _WINDOWS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "gemma2": _SHAPE | _WINDOWS | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0},
    "gpt_oss": _SHAPE | _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": _SHAPE | {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "phi": _SHAPE,  # Its head has a bias.
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    # At the default, its gated norm magnifies rounding until stock's own gradient is 6e-4 from that in fp64.
    "rms_norm_eps": 1e-3,
}
HYBRID = {
    "qwen3_5_text": _SHAPE | _LINEAR,
    "qwen3_next": _SHAPE | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 16},
}
PLAIN = {
    "qwen2_moe": _SHAPE | _EXPERTS | _WINDOWS | {"use_sliding_window": True, "sliding_window": 12},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "openai-gpt": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},  # It has no cache at all.
}
FAMILIES = FAST | HYBRID | PLAIN
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
# For particular tests. DeepSeek's router has a buffer that checkpoints store.
OTHERS = {
    "qwen3_5_moe_text": HYBRID["qwen3_next"],
    "qwen2": _SHAPE | _WINDOWS | {"use_sliding_window": True},
    "mistral": _SHAPE | {"sliding_window": 6},
    "deepseek_v3": _SHAPE | _LATENT | _GROUPED | {"num_key_value_heads": 4, "moe_intermediate_size": 16},
    "mixtral": _SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": _SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_tokenizer(template=TEMPLATE, adds_bos=False):
    """A token for each byte."""
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save_model(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **_COMMON | (FAMILIES | OTHERS)[family] | changes)
    )
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            if name.endswith("bias"):
                parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_distributions(model, context, ids, temperature=1.0):
    logits = model(input_ids=torch.tensor([[*context, *ids]]), use_cache=False).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def stock_logprobs(model, context, ids, temperature=1.0):
    return stock_distributions(model, context, ids, temperature)[range(len(ids)), list(ids)]


def turn(context, ids, logprob=0.0):
    return Turn(tuple(context), tuple(ids), (logprob,) * len(ids), (0,) * len(ids), "stop")


def tokens(rng, count):
    return tuple(rng.randrange(3, 259) for _ in range(count))


def tangled_turns(seed=0):
    """Two prompts with a common start. Samples repeat, share a start, and carry on into a second turn."""
    rng = random.Random(seed)
    system = tokens(rng, 4)
    turns = [turn(tokens(rng, 1), tokens(rng, 1))]
    for prompt in (system + tokens(rng, 3), system + tokens(rng, 16)):
        first = tokens(rng, 7)
        completions = [first, first, first[:3], first[:2] + tokens(rng, 6), tokens(rng, 1), tokens(rng, 12)]
        turns += [turn(prompt, ids) for ids in completions]
        turns.append(turn(prompt + first + tokens(rng, 3), tokens(rng, 4)))
    rng.shuffle(turns)
    return turns


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
