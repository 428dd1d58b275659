"""Weights from disk or the hub, as a `Policy`."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from treadle.accelerator.matmul import use_fastest
from treadle.errors import InputError, summary
from treadle.model.policy import Policy
from treadle.model.probe import probe
from treadle.model.source import ModelSource

Adapt = Callable[[Any], object]  # Changes a model that has just been made: it adds adapters, or splits it.


def load_model(source: ModelSource, dtype: torch.dtype | str, mapped: bool = False) -> Any:
    """The stock model on the CPU. It stays in evaluation mode for good, which is what turns dropout off.

    With `mapped`, parameters may stay memory-mapped. They then take no memory, and cannot be offloaded.
    """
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
        if not mapped and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
    return model.eval()


def empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The same model on the meta device."""
    config = AutoConfig.from_pretrained(source.name, trust_remote_code=source.trust_remote_code)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code).eval()


def describe(source: ModelSource) -> dict[str, bytes]:
    """The files that make fp32 weights a Hugging Face folder: the configs, the tokenizer and any code."""
    model = empty_model(source, torch.float32)
    model.config.architectures = [type(model).__name__]
    with tempfile.TemporaryDirectory() as name:
        if model.is_remote_code():
            custom_object_save(model, name, config=model.config)
        folder = Path(name)
        model.config.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        with contextlib.suppress(OSError):  # Not every model has generation defaults.
            # Not `save_pretrained`, which refuses some that load.
            GenerationConfig.from_pretrained(source.name).to_json_file(folder / "generation_config.json")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load_policy(source: ModelSource, dtype: torch.dtype, device: torch.device, adapt: Adapt | None = None) -> Policy:
    model = load_model(source, dtype)
    if adapt:
        adapt(model)
    use_fastest(model.to(device))
    return Policy(model, probe(model, dtype), dtype)
