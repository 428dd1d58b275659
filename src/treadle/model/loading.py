"""Weights from disk or the hub, as a `Policy`."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from treadle.devices.matmul import use_fastest
from treadle.errors import InputError, summary
from treadle.model.policy import Policy
from treadle.model.probe import probe
from treadle.model.source import ModelSource


def load_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The stock model on the CPU. It stays in evaluation mode for good, which is what turns dropout off."""
    if getattr(source.config, "quantization_config", None):
        raise InputError(f"model: {source.name} is quantised, and cannot be trained. Use its unquantised release.")
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name, dtype=dtype, trust_remote_code=source.trust_remote_code, output_loading_info=True
        )
    except MemoryError:
        raise
    except Exception as error:  # safetensors, the hub and torch each have their own kinds.
        raise InputError(f"model: the weights of {source.name} cannot be loaded. {summary(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model: {source.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    for parameter in model.parameters():
        if not parameter.untyped_storage().resizable():  # A window on the file, which could not be offloaded.
            parameter.data = parameter.data.clone()
    return model.eval()


def empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The same model with no memory behind it."""
    config = AutoConfig.from_pretrained(source.name, trust_remote_code=source.trust_remote_code)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code).eval()


def load_policy(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Policy:
    model = load_model(source, dtype).to(device)
    use_fastest(model)
    return Policy(model, probe(model, dtype), dtype)
