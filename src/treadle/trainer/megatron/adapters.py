"""LoRA on megatron-core's layers, with the tensors that peft would have."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from treadle.config.roles import LoraConfig
from treadle.errors import InputError
from treadle.model.lora import factor_names
from treadle.model.names import Part
from treadle.trainer.megatron.layers import sum_gradients
from treadle.trainer.megatron.layout import Block, LocalParameter, StockTensor


class Adapter(nn.Module):
    """The adapter of one Hugging Face layer. The factor on the sharded side is sharded, and the other replicated."""

    def __init__(self, weight: Tensor, blocks: Sequence[Block], factors: Sequence[StockTensor], scale: float) -> None:
        super().__init__()
        down, up = factors
        self.scale = scale
        self._rows = torch.tensor([row for block in blocks for row in block.rows], device=weight.device)
        self.down = nn.Parameter(weight.new_zeros(down.shape[0], weight.shape[1]))
        self.up = nn.Parameter(weight.new_zeros(len(self._rows), up.shape[1]))
        self._by_rows = self.up.shape != up.shape
        up_blocks, at = [], 0
        for block in blocks:
            up_blocks.append(Block(range(at, at + len(block.rows)), up, block.row))
            at += len(block.rows)
        self.held = [_held(self.down, [Block(down.rows, down, 0, blocks[0].column)]), _held(self.up, up_blocks)]

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Any) -> Any:
        if not self.scale:
            return outputs
        low = F.linear(inputs[0], self.down)
        if isinstance(layer, nn.Linear):  # It exchanges nothing with other ranks.
            return self._added(outputs, low)
        gather = tensor_parallel.gather_from_sequence_parallel_region
        scatter = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        return self._added(outputs[0], gather(low) if self._by_rows else scatter(low)), outputs[1]

    def _added(self, output: Tensor, low: Tensor) -> Tensor:
        return output.index_add(-1, self._rows, F.linear(low, self.up), alpha=self.scale)


def _held(factor: Tensor, blocks: Sequence[Block]) -> LocalParameter:
    held = LocalParameter(factor, blocks)
    if factor.shape != blocks[0].whole.shape:
        return held
    sum_gradients(factor)
    return replace(held, repeated=parallel_state.get_tensor_model_parallel_rank() > 0)


def adapt(
    model: nn.Module, held: Sequence[LocalParameter], wanted: Mapping[str, Tensor], config: LoraConfig
) -> list[LocalParameter]:
    """Freezes the model, and gives an adapter to each layer that has a factor in `wanted`."""
    model.requires_grad_(False)
    owners = {id(weight): it for it in model.modules() if (weight := getattr(it, "weight", None)) is not None}
    factors = {name: StockTensor(name, tuple(it.shape), [Part.whole(name, it)]) for name, it in wanted.items()}
    adapters = []
    for it in held:
        by_factors = defaultdict(list)
        for block in it.blocks:
            by_factors[factor_names(block.whole.name)].append(block)
        for (down, up), blocks in by_factors.items():
            if down in factors:
                adapters.append(Adapter(it.parameter, blocks, (factors[down], factors[up]), config.alpha / config.rank))
                owners[id(it.parameter)].register_forward_hook(adapters[-1].add_to)
    if not adapters:
        raise InputError("train.lora.targets leaves a pipeline stage with no adapter. Name more, or use fewer stages.")
    model.adapters = nn.ModuleList(adapters)
    return [it for adapter in adapters for it in adapter.held]


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    scales = {adapter: adapter.scale for adapter in model.modules() if isinstance(adapter, Adapter)}
    for adapter in scales:
        adapter.scale = 0
    try:
        yield
    finally:
        for adapter, scale in scales.items():
            adapter.scale = scale
