"""What a plan starts from: the machine's sizes, and a model's, counted on a copy that has no memory behind it."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from treadle.accelerator.device import pick_device, pick_dtype, total_memory
from treadle.compat.transformers import checkpointable_layers, vision_tower
from treadle.config.roles import TrainConfig
from treadle.model import lora, quantize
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
    frozen_tower: int = 0
    quantized: int = 0
    computed: int = 0  # The weights of the largest module that computes its own at each use.

    @property
    def trained(self) -> int:
        return self.adapters or self.parameters - self.frozen_tower

    @property
    def head(self) -> int:
        return self.shape.vocab_size * self.shape.hidden_size

    @property
    def layers(self) -> int:
        return getattr(self.shape, "num_hidden_layers", 1)


def measure(source: ModelSource, train: TrainConfig | None = None) -> Sizes:
    """`train` is for the model that trains."""
    model, shape = empty_model(source, torch.float32), source.config
    adapters, tower = train.lora if train else None, train is not None and train.trains_tower
    adapted = lora.targets(model, adapters, tower) if adapters else []
    factors = [it for name in adapted for it in lora.factor_shapes(model, name, adapters.rank)] if adapters else []
    quantized = quantize.quantizable(model) if train and train.quantize else {}
    computed = Counter[str]()
    for name in {*quantized, *filter(lora.is_fused, adapted)}:
        computed[name.rpartition(".")[0]] += model.get_parameter(name).numel()
    ends = {layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}
    kinds = getattr(shape, "layer_types", None) or ["attention"] * getattr(shape, "num_hidden_layers", 1)
    heads = getattr(shape, "num_key_value_heads", None) or getattr(shape, "num_attention_heads", 0)
    return Sizes(
        shape,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        adapters=sum(map(math.prod, factors)),
        experts=sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name),
        ends=sum(weight.numel() for weight in ends),
        cached=2 * heads * head_width(shape) * sum(kind != "linear_attention" for kind in kinds) if heads else 0,
        has_layers=bool(checkpointable_layers(model)),
        frozen_tower=0 if tower else sum(it.numel() for module in vision_tower(model) for it in module.parameters()),
        quantized=sum(weight.numel() for weight in quantized.values()),
        computed=max(computed.values(), default=0),
    )
