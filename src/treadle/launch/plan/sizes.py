"""A model's sizes, counted on a copy of it that has no memory behind it."""

from dataclasses import dataclass
from typing import Any

import torch

from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.model.loading import empty_model
from treadle.model.source import ModelSource
from treadle.trainer.activations import marked_layers
from treadle.trainer.megatron.families import head_width


@dataclass(frozen=True)
class Sizes:
    """In numbers of values."""

    shape: Any
    parameters: int
    adapters: int
    experts: int
    ends: int  # The embeddings and the head.
    cached: int  # The keys and values of one token.
    marks_layers: bool  # So that they can be recomputed or compiled.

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
        marks_layers=bool(marked_layers(model)),
    )
