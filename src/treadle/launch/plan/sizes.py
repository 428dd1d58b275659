"""What a plan starts from: the machine's sizes, and a model's, counted on a copy that has no memory behind it."""

import math
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from treadle.accelerator.device import pick_device, pick_dtype, total_memory
from treadle.compat.transformers import checkpointable_layers
from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.model.loading import ModelSource, empty_model
from treadle.trainer.megatron.families import head_width


@dataclass(frozen=True)
class Machine:
    device: torch.device
    memory: int  # Of one GPU, or of the whole machine where it has none.
    itemsize: int  # Of the computation.
    node_devices: int
    host_memory: float = math.inf  # Of a node that has GPUs.


def this_machine(precision: str, node_devices: int, device: torch.device | None = None) -> Machine:
    device = device or pick_device()
    itemsize = pick_dtype(precision, device).itemsize
    return Machine(device, total_memory(device), itemsize, node_devices, psutil.virtual_memory().total)


@dataclass(frozen=True)
class Sizes:
    """In numbers of values."""

    shape: Any
    parameters: int
    adapters: int
    experts: int
    ends: int  # The embeddings and the head.
    cached: int  # The keys and values of one token.
    has_layers: bool  # So that they can be recomputed or compiled.

    @property
    def trained(self) -> int:
        return self.adapters or self.parameters

    @property
    def head(self) -> int:
        return self.shape.vocab_size * self.shape.hidden_size

    @property
    def layers(self) -> int:
        return getattr(self.shape, "num_hidden_layers", 1)


def measure(source: ModelSource, adapters: LoraConfig | None = None) -> Sizes:
    model, shape = empty_model(source, torch.float32), source.config
    adapted = [model.get_submodule(name).weight for name in lora.targets(model, adapters)] if adapters else []
    ends = {layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}
    kinds = getattr(shape, "layer_types", None) or ["attention"] * getattr(shape, "num_hidden_layers", 1)
    heads = getattr(shape, "num_key_value_heads", None) or getattr(shape, "num_attention_heads", 0)
    return Sizes(
        shape,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        adapters=adapters.rank * sum(sum(weight.shape) for weight in adapted) if adapters else 0,
        experts=sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name),
        ends=sum(weight.numel() for weight in ends),
        cached=2 * heads * head_width(shape) * sum(kind != "linear_attention" for kind in kinds) if heads else 0,
        has_layers=bool(checkpointable_layers(model)),
    )
