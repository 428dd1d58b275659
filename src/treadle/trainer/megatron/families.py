"""The models that the Megatron back end trains. All name their tensors as Llama does, so a family is a row here."""

from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError


@dataclass(frozen=True)
class Family:
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, experts=True),
}
# The settings that would make a model of these families something else.
_USUAL = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


def family_of(shape: Any, key: str = "model") -> Family:
    """`key` is the one in the config that names the model."""
    if shape.model_type not in FAMILIES:
        raise InputError(
            f"{key} is a {shape.model_type}, but train.backend megatron takes only: {', '.join(FAMILIES)}. "
            "Use train.backend=torch, with train.pipeline=1 and, for LoRA, train.tensor=1."
        )
    for name, usual in _USUAL.items():
        if (getattr(shape, name, None) or usual) != usual:
            raise InputError(f"{key} has {name} {getattr(shape, name)}, which train.backend megatron does not support.")
    if (rope := shape.rope_parameters["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        raise InputError(f"{key} has {rope} RoPE, which train.backend megatron does not support.")
    return FAMILIES[shape.model_type]


def head_width(shape: Any) -> int:
    return getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads


def window(shape: Any, layer: int) -> int | None:
    kinds = getattr(shape, "layer_types", None)
    return getattr(shape, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
