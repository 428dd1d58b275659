"""What a back end supplies (a model, an optimizer, their tensors by name), and how many tokens fit in its passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.accelerator.device import activation_memory, total_memory
from treadle.accelerator.transfers import local
from treadle.checkpoint.export import Specs
from treadle.checkpoint.tensors import Shard
from treadle.compat.torch import wrap_forward
from treadle.config.roles import TrainConfig
from treadle.model.context import ContextParallel
from treadle.model.head import Head
from treadle.records import PackedBatch

Remedy = dict[str, int | bool]  # Keys of `train` that take less memory.
MIN_TOKENS, MAX_TOKENS = 512, 16384
STATE_BYTES = 18  # For a parameter that trains: master, gradient, two moments and a bf16 copy.


class Budget(NamedTuple):
    tokens: int
    elastic: bool  # Whether a shared prefix may come on top. On a CPU, `auto` is far from what the memory allows.


def token_bytes(config: TrainConfig, shape: Any, itemsize: int) -> int:
    """The bytes of activations that are saved for the backward pass, for one token on one device."""
    layer = layer_bytes(shape, itemsize, bool(config.lora))
    layers = getattr(shape, "num_hidden_layers", 1)
    recomputed = 2 * layer + layers * shape.hidden_size * 4
    # A pipeline's first stage has as many micro-batches under way as there are stages, so that saves nothing.
    return (recomputed if config.activation_checkpointing is True else layers * layer) // config.span


def layer_bytes(shape: Any, itemsize: int, adapters: bool = False) -> int:
    """The bytes of one token's activations in one layer."""
    width = shape.hidden_size
    heads = getattr(shape, "num_attention_heads", 1)
    mlp = _mlp_width(shape)
    each = getattr(shape, "head_dim", None) or width // heads
    attention = each * (heads + (getattr(shape, "num_key_value_heads", None) or heads))
    # Norms keep their inputs in fp32 whatever the precision, and so does each of peft's adapters.
    in_fp32 = 2 * width + attention + (5 * width + each * heads + mlp if adapters and itemsize < 4 else 0)
    return itemsize * (6 * width + 3 * attention + 4 * mlp) + 4 * in_fp32


def _mlp_width(shape: Any) -> int:
    """The MLP width that one token passes through. Each of its experts also copies it, going in and coming out."""
    dense = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    if experts := getattr(shape, "num_experts_per_tok", None):
        return experts * ((getattr(shape, "moe_intermediate_size", None) or dense) + shape.hidden_size // 2)
    return dense


def agree_on_budget(
    config: TrainConfig, shape: Any, dtype: torch.dtype, parameters: Iterable[Tensor], most: Callable[[int], int]
) -> Budget:
    """The token budget that all ranks use. `auto` follows from the model's shape and the device's total memory."""
    held = list(parameters)
    occupied = sum(local(it).numel() * (STATE_BYTES if it.requires_grad else it.itemsize) for it in held)
    device = held[0].device
    each = token_bytes(config, shape, dtype.itemsize)
    own = fitting(config, each, device, activation_memory(device, occupied, total_memory(device)))
    return own._replace(tokens=most(own.tokens))


def fitting(config: TrainConfig, each: int, device: torch.device, memory: int) -> Budget:
    if config.micro_batch_tokens != "auto":
        return Budget(config.micro_batch_tokens, False)
    return Budget(min(max(memory // each, MIN_TOKENS), MAX_TOKENS * config.context), device.type == "cpu")


# It is given the hidden states that predict this rank's pairs, and returns what to run the backward pass from, if any.
Finish = Callable[[PackedBatch, Tensor, Head], Tensor | None]
Stream = Iterator[tuple[str, Tensor]]


class ModelBackend(Protocol):
    device: torch.device
    packs: bool  # Whether a micro-batch's branches may have ancestors.
    budget: Budget  # Of a micro-batch.
    context: ContextParallel
    can_recompute: bool  # Whether activation checkpointing is off, and could be turned on.

    def most(self, count: int) -> int:
        """The largest of all the ranks' counts."""

    def run(self, micro_batches: Sequence[PackedBatch], finish: Finish) -> list[Tensor | None]:
        """`finish` is called for each in turn, on the ranks that hold the head. The ranks' gradients add up.

        Under router replay, it returns the experts that each micro-batch's routers would themselves have chosen.
        """

    def reduce_memory(self, remedy: Remedy) -> bool:
        """Take it up after a pass that ran out of memory. False where that pass has left other ranks waiting."""

    def parameters(self) -> Iterable[Tensor]: ...

    def without_adapters(self) -> AbstractContextManager[Any]: ...


def recompute(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        wrap_forward(layer, _checkpointed)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


class Optimizer(Protocol):
    """An optimizer on fp32 master weights."""

    def step(self, lr: float, loss_scale: float = 1.0) -> float:
        """Returns the gradient's norm, unscaled and before clipping. If that is not finite, nothing changes."""

    def allocate_gradients(self) -> None:
        """Before the passes of an update."""

    def zero_grad(self) -> None: ...

    def state(self) -> list[Tensor]:
        """The masters and moments, other than the model's own parameters. No pass reads them."""

    def buffers(self) -> list[Tensor]:
        """What it keeps for gradients. Between two updates, their contents do not matter."""

    def loaded(self) -> None:
        """After its shards have been overwritten."""


class NamedTensors(Protocol):
    """A learner's tensors under the names that they have on disk, so that neither layout nor back end shows."""

    first: bool  # Whether this rank writes the files.

    def shards(self) -> list[Shard]:
        """This rank's part of all that training changes."""

    def served(self, merged: bool = True) -> tuple[Specs, Stream]:
        """The model in the compute precision, with any adapters `merged` in. All ranks must read the whole stream."""

    def adapters(self) -> tuple[Specs, Stream]:
        """The factors that `served` merges."""

    def owned(self) -> list[Shard]:
        """Of a model without adapters: this rank's part of `served`, in any float type. No other rank has it too."""

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        """The same from the master weights, or else the adapters alone."""


def clipping(norm: float, most: float | None) -> float:
    """What a gradient of that norm is multiplied by."""
    return most / norm if most and norm > most else 1.0
