"""An adapter in peft's files, as the start of a LoRA run: its settings, and whether training can go on from it."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from treadle.config.roles import LoraConfig
from treadle.errors import InputError, summary
from treadle.model import lora
from treadle.model.score_head import SCORE, has_score_layer

SETTINGS = "adapter_config.json"
# With any of these, an adapter is more than two factors at one scale for each weight.
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda")


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder / SETTINGS} cannot be read. {summary(error)}") from None


def completed(config: LoraConfig, model: Any, tower: bool) -> LoraConfig:
    """With the rank, alpha and targets of the adapter in `init`. Those that the user has set must be the same."""
    assert config.init
    settings = read_settings(Path(config.init))
    rank, alpha = _rank_and_alpha(settings)
    weights = _adapted_weights(config.init, model, tower, rank, settings.get("target_parameters") or [])
    for key, theirs in (("rank", rank), ("alpha", alpha)):
        if key in config.model_fields_set and not math.isclose(getattr(config, key), theirs):
            raise InputError(f"the adapter's {key} is {theirs:g}, not {getattr(config, key):g}. Leave `{key}` out.")
    targets = _as_targets(weights, model, tower)
    if "targets" in config.model_fields_set:
        if lora.targets(model, config, tower) != weights:
            raise InputError(f"the adapter's targets are other layers: {', '.join(targets):.200}. Leave `targets` out.")
        targets = config.targets
    return config.model_copy(update={"rank": rank, "alpha": alpha, "targets": targets})


def _rank_and_alpha(settings: dict[str, Any]) -> tuple[int, float]:
    extras = [key for key in _UNSUPPORTED if settings.get(key)]
    extras += ["init_lora_weights"] * str(settings.get("init_lora_weights")).startswith(_CHANGE_THE_BASE)
    extras += ["peft_type"] * (settings.get("peft_type") != "LORA")
    if extras:
        raise InputError(
            f"only plain LoRA can be trained further, and this adapter's {extras[0]} is "
            f"{settings.get(extras[0])!s:.60}. Give it as `model`, which merges it."
        )
    rank, alpha = settings.get("r"), settings.get("lora_alpha")
    if not (isinstance(rank, int) and isinstance(alpha, int | float) and rank > 0 and alpha > 0):
        raise InputError(f"the adapter's {SETTINGS} needs an `r` and a `lora_alpha` above 0.")
    return rank, alpha * (math.sqrt(rank) if settings.get("use_rslora") else 1.0)  # The same scale.


def _adapted_weights(folder: str, model: Any, tower: bool, rank: int, parameters: list[str]) -> list[str]:
    named = tuple(map(lora.without_decoder, parameters))
    experts = [name for name in lora.expert_weights(model) if lora.without_decoder(name).endswith(named)]
    weights = [*lora.linear_weights(model, tower), *experts]
    names = [name for weight in weights for name in lora.factor_names(weight)] + [SCORE] * has_score_layer(model)
    try:
        found, strays = lora.read_factors(folder, names)
    except (OSError, SafetensorError) as error:
        raise InputError(f"the adapter's tensors cannot be read. {summary(error)}") from None
    if strays or not found:
        raise InputError(
            f"the adapter has {strays[0] if strays else 'no tensors'}, which this run would not train. Check `model` "
            "and train.vision, or give the adapter as `model`, which merges it."
        )
    weights = [weight for weight in weights if found.keys() & lora.factor_names(weight)]
    for weight in weights:
        for name, shape in zip(lora.factor_names(weight), lora.factor_shapes(model, weight, rank), strict=True):
            if name not in found or found[name].shape != shape:
                has = f"has one of {tuple(found[name].shape)}" if name in found else "has none"
                raise InputError(f"`model` needs {name} of {shape}, but the adapter {has}. Is that its base?")
    return weights


def _as_targets(weights: list[str], model: Any, tower: bool) -> tuple[str, ...]:
    """The shortest way to write them."""
    whole = tuple(weight.removesuffix(".weight") for weight in weights)
    ends = tuple(sorted({".".join(name.split(".")[-2 if lora.is_fused(name) else -1 :]) for name in whole}))
    short = (("all-linear",), ends)
    return next((it for it in short if lora.targets(model, LoraConfig(targets=it), tower) == weights), whole)
