"""The models that the Megatron back end trains. A family whose layers are named as these are is a row here."""

from dataclasses import dataclass
from typing import Any

from treadle.config.roles import TrainConfig
from treadle.errors import InputError


@dataclass(frozen=True)
class Family:
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: bool = False
    hybrid: bool = False  # Linear attention, a gate on full attention, zero-centred norms and any shared expert.


# By the type of the text model, which a vision-language model has inside it.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen2_vl_text": Family(qkv_bias=True),
    "qwen2_5_vl_text": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, experts=True),
    "qwen3_vl_text": Family(qk_norm=True),
    "qwen3_next": Family(qk_norm=True, experts=True, hybrid=True),
    "qwen3_5_text": Family(qk_norm=True, hybrid=True),
    "qwen3_5_moe_text": Family(qk_norm=True, experts=True, hybrid=True),
}
# The settings that would make a model of these families something else.
_USUAL = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_USE_TORCH = "Use train.backend=torch, with train.pipeline=1."


def family_of(shape: Any, key: str = "model") -> Family:
    """`key` is the one in the config that names the model."""
    if shape.model_type not in FAMILIES:
        raise InputError(
            f"{key} is a {shape.model_type}, but train.backend megatron takes only: {', '.join(FAMILIES)}. {_USE_TORCH}"
        )
    for name, usual in _USUAL.items():
        if (getattr(shape, name, None) or usual) != usual:
            raise InputError(f"{key} has {name} {getattr(shape, name)}, which train.backend megatron does not support.")
    if (rope := shape.rope_parameters["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        raise InputError(f"{key} has {rope} RoPE, which train.backend megatron does not support.")
    return FAMILIES[shape.model_type]


def check_family(shape: Any, train: TrainConfig, key: str = "model") -> None:
    """Refuses what `family_of` does, and degrees that the family's own kinds of layer do not take."""
    if not family_of(shape, key).hybrid:
        return
    if train.context > 1:
        raise InputError(f"train.context is {train.context}, but {key} has linear attention, which needs 1.")
    for name in ("linear_num_key_heads", "shared_expert_intermediate_size"):
        if (count := getattr(shape, name, 0)) % train.tensor:
            raise InputError(f"train.tensor is {train.tensor}, but must divide the {name} of {key}, which is {count}.")


def head_width(shape: Any) -> int:
    return getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads


def window(shape: Any, layer: int) -> int | None:
    kinds = getattr(shape, "layer_types", None)
    return getattr(shape, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
