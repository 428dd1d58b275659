"""A frozen base in 4 bits (NF4) or 8, through bitsandbytes. Each weight is decoded where it is used.

A weight is held as one flat tensor of bytes: its codes, and then an fp32 scale for each block. FSDP shards that as it
would any other. Encoding is always on the CPU, so the base is the same on every device and in every layout.
"""

import functools
import importlib.util
import math
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compat.bitsandbytes import import_offline
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.computed import computed_weights, plain_name, store_as

BLOCK = 64  # Values that share a scale.


def check_installed() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            "train.quantize needs bitsandbytes, which is not installed. Install Treadle with its `quantize` extra."
        )


def stored_bytes(values: int, bits: int) -> int:
    return values * bits // 8 + values // BLOCK * 4


def quantizable(model: Any) -> dict[str, Tensor]:
    """The frozen weights of the text model's linear layers and experts. The head and routers are not among them."""
    tensors = {plain_name(name): it for name, it in model.named_parameters()}
    names = [*lora.linear_weights(model), *lora.expert_weights(model)]
    return {name: tensors[name] for name in names if name in tensors and tensors[name].numel() % BLOCK == 0}


class Codec(nn.Module):
    """Of one weight. Calling it decodes."""

    def __init__(self, like: Tensor, bits: int) -> None:
        super().__init__()
        self.shape, self.dtype, self.bits = like.shape, like.dtype, bits

    def encode(self, weight: Tensor) -> Tensor:
        if weight.is_meta:
            return weight.new_empty(stored_bytes(weight.numel(), self.bits), dtype=torch.uint8)
        library, blocks = import_offline(), weight.detach().reshape(-1, BLOCK)
        if self.bits == 4:
            codes, state = library.quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
        else:
            codes, state = library.quantize_blockwise(blocks, _even_levels(weight.device), blocksize=BLOCK)
        return torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])

    def forward(self, stored: Tensor) -> Tensor:
        library, values = import_offline(), math.prod(self.shape)
        codes, scales = stored.tensor_split([values * self.bits // 8])
        common = {"absmax": scales.view(torch.float32), "blocksize": BLOCK, "dtype": self.dtype}
        if self.bits == 4:
            state = library.QuantState(shape=(values // BLOCK, BLOCK), quant_type="nf4", **common)
            return library.dequantize_4bit(codes, state).view(self.shape)
        state = library.QuantState(code=_even_levels(stored.device), **common)
        return library.dequantize_blockwise(codes, state).view(self.shape)


@functools.cache
def _even_levels(device: torch.device) -> Tensor:
    """The library's default levels are for an optimizer's moments. On weights, these have half the error."""
    return import_offline().create_linear_map().to(device)


def quantize(model: Any, bits: int) -> None:
    """Of a model that is on the CPU or the meta device, and has its adapters."""
    weights = quantizable(model)
    while weights:  # Each is freed as it goes.
        name, weight = weights.popitem()
        owner, _, attribute = name.rpartition(".")
        codec = Codec(weight, bits)
        store_as(model.get_submodule(owner), attribute, codec.encode(weight), codec)


def codecs(model: nn.Module) -> dict[str, Codec]:
    """By the names that `stored_tensors` has."""
    firsts = {lora.stored_name(name): steps[0] for name, steps in computed_weights(model).items()}
    return {name: step for name, step in firsts.items() if isinstance(step, Codec)}


def rounded(weight: Tensor, bits: int) -> Tensor:
    """As a quantised base has it."""
    codec = Codec(weight, bits)
    return codec(codec.encode(weight))
