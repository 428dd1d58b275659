"""LoRA on Megatron's fused and sharded linear layers, with the tensors that peft would have."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from treadle.config.roles import LoraConfig
from treadle.model.lora import factor_names
from treadle.trainer.megatron.layout import Block, LocalParameter


class Adapter(nn.Module):
    """The adapter of one Hugging Face layer. The factor on the sharded side is sharded, and the other replicated."""

    def __init__(self, weight: Tensor, blocks: Sequence[Block], by_rows: bool, config: LoraConfig) -> None:
        super().__init__()
        self.scale, self._by_rows = config.alpha / config.rank, by_rows
        self._split = parallel_state.get_tensor_model_parallel_world_size() > 1
        self._rows = torch.tensor([row for block in blocks for row in block.rows], device=weight.device)
        self.down = nn.Parameter(weight.new_zeros(config.rank, weight.shape[1]))
        self.up = nn.Parameter(weight.new_zeros(len(self._rows), config.rank))
        vars(self.down if by_rows else self.up)["sequence_parallel"] = self._split  # Then its gradient is summed.
        first = blocks[0]
        repeated = parallel_state.get_tensor_model_parallel_rank() > 0
        down, up = factor_names(first.name)
        outputs, inputs = first.shape
        down_block = Block(range(config.rank), down, (config.rank, inputs), 0, first.column)
        up_block = Block(range(len(self._rows)), up, (outputs, config.rank), first.row)
        self.held = [
            LocalParameter(self.down, [down_block], repeated and by_rows),
            LocalParameter(self.up, [up_block], repeated and not by_rows),
        ]

    def add_to(self, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.scale:
            return outputs
        low = F.linear(inputs[0], self.down)
        if self._split:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            scatter = tensor_parallel.reduce_scatter_to_sequence_parallel_region
            low = gather(low) if self._by_rows else scatter(low)
        return outputs[0].index_add(-1, self._rows, F.linear(low, self.up), alpha=self.scale), outputs[1]


def adapt(
    model: nn.Module, held: Sequence[LocalParameter], wanted: Mapping[str, Tensor], config: LoraConfig
) -> list[LocalParameter]:
    """Freezes the model, and gives an adapter to each layer that has a factor in `wanted`."""
    model.requires_grad_(False)
    owners = {
        id(weight): (name, it)
        for name, it in model.named_modules()
        if (weight := getattr(it, "weight", None)) is not None
    }
    adapters = nn.ModuleList()
    for it in held:
        by_name = defaultdict(list)
        for block in it.blocks:
            by_name[block.name].append(block)
        for blocks in (blocks for name, blocks in by_name.items() if factor_names(name)[0] in wanted):
            name, layer = owners[id(it.parameter)]
            adapter = Adapter(it.parameter, blocks, name.endswith(("linear_qkv", "linear_fc1")), config)
            adapters.append(adapter)
            layer.register_forward_hook(adapter.add_to)
    model.adapters = adapters
    return [it for adapter in model.modules() if isinstance(adapter, Adapter) for it in adapter.held]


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
