"""One stage of a Megatron model as the trainer's `ModelBackend`, run by Megatron's own schedules."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from treadle.accelerator.repeatable import Gather
from treadle.accelerator.transfers import upload
from treadle.config.roles import TrainConfig
from treadle.model.attention import TreePlan
from treadle.model.context import ContextParallel
from treadle.model.head import Head, Vocabulary
from treadle.model.loading import ModelSource
from treadle.model.routing import Choices, Routing
from treadle.records import PackedBatch
from treadle.runtime.process_groups import World
from treadle.trainer.backend import Finish, Remedy, agree_on_budget
from treadle.trainer.megatron.families import head_width, window
from treadle.trainer.megatron.layout import layout
from treadle.trainer.megatron.model import MicroBatchState, build, switched_off


class MegatronBackend:
    packs = True

    def __init__(
        self, source: ModelSource, config: TrainConfig, dtype: torch.dtype, device: torch.device, world: World
    ) -> None:
        """Its weights are all 0."""
        self.device, self._shape, self._config, self._world = device, source.config, config, world
        group, rank = parallel_state.get_context_parallel_group(), parallel_state.get_context_parallel_rank()
        self.context = ContextParallel(group, rank, config.context, multiple=config.tensor)
        self.model = self.wrapped = build(source.config, config, dtype, device)  # DDP may replace `wrapped`.
        self.held = layout(self.model, source.config)
        for parameter in self.model.parameters():
            parameter.detach().zero_()
        self._frequencies, self._sharpening = _rope(source.config, device)
        self._routing: Routing | None = None
        self.can_recompute = config.activation_checkpointing is not True
        self.budget = agree_on_budget(config, source.config, dtype, self.model.parameters(), self.most)

    def replay_routers(self) -> None:
        routers = {layer.layer_number - 1: layer.mlp.router for layer in self.model.decoder.layers}
        self._routing = Routing(routers, self._shape.num_experts_per_tok)

    def most(self, count: int) -> int:
        return int(self._world.combine(count, dist.ReduceOp.MAX))

    def reduce_memory(self, remedy: Remedy) -> bool:
        return False

    def parameters(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def without_adapters(self) -> AbstractContextManager[Any]:
        return switched_off(self.model)

    def run(self, micro_batches: Sequence[PackedBatch], finish: Finish) -> list[Tensor | None]:
        if not micro_batches:
            return []
        passes = [(packed, self._pass(packed)) for packed in micro_batches]

        def forward(remaining: Iterator[tuple[PackedBatch, MicroBatchState]], model: Any) -> tuple[Tensor, Any]:
            packed, current = next(remaining)
            own = self.context.own(packed)
            tokens, positions = (upload(it[own], self.device) for it in (packed.tokens, packed.positions))
            angles = (positions[:, None] * self._frequencies).repeat(1, 2)
            return model(tokens, angles, current), functools.partial(self._finish, packed, finish)

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(passes),
            model=self.wrapped,
            num_microbatches=len(passes),
            seq_length=self.budget.tokens,  # Unused, since each stage tells the next the shape.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        return [self._own_choices(packed, current.choices) if self._routing else None for packed, current in passes]

    def _pass(self, packed: PackedBatch) -> MicroBatchState:
        given = None if packed.experts is None else upload(packed.experts[self._routed(packed)], self.device).long()
        windows = [window(self._shape, layer) for layer in range(self._shape.num_hidden_layers)]
        plan = self.context.plan(TreePlan(packed.branches, self.device))
        return MicroBatchState(plan, windows, self._sharpening, self._routing, Choices(given))

    def _finish(self, packed: PackedBatch, finish: Finish, hidden: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        model, vocabulary = self.model, None
        weight = (
            model.shared_embedding_or_output_weight() if self._shape.tie_word_embeddings else model.output_layer.weight
        )
        if self._config.tensor > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
            start = parallel_state.get_tensor_model_parallel_rank() * len(weight)
            vocabulary = Vocabulary(start, self._shape.vocab_size, parallel_state.get_tensor_model_parallel_group())
        sources = packed.sources[self.context.pairs(packed)] - self.context.own(packed).start
        hidden = Gather(sources, self.device)(hidden[:, 0])
        value = finish(packed, hidden, Head(weight, vocabulary=vocabulary))
        return hidden.new_zeros(()) if value is None else value, torch.ones((), dtype=torch.int, device=self.device), {}

    def _routed(self, packed: PackedBatch) -> slice:
        """The tokens that this rank's routers see."""
        each = len(packed.tokens) // self._config.span
        start = self.context.own(packed).start + parallel_state.get_tensor_model_parallel_rank() * each
        return slice(start, start + each)

    def _own_choices(self, packed: PackedBatch, choices: Choices) -> Tensor:
        """The routers' own choices, gathered from all the ranks that saw some of the tokens in some of the layers."""
        shape = (len(packed.tokens), self._shape.num_hidden_layers, self._shape.num_experts_per_tok)
        own = torch.zeros(shape, dtype=torch.int32, device=self.device)
        own[self._routed(packed), sorted(choices.made)] = choices.own.int()
        for group in (parallel_state.get_model_parallel_group(), self.context.group):
            dist.all_reduce(own, group=group)
        return own.to(torch.int16)


def _rope(shape: Any, device: torch.device) -> tuple[Tensor, float]:
    """RoPE's inverse frequencies, and what it scales queries and keys by."""
    if (kind := shape.rope_parameters["rope_type"]) != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](shape)
        return frequencies.to(device), scale
    exponents = torch.arange(0, head_width(shape), 2, device=device).float() / head_width(shape)
    return 1 / shape.rope_parameters["rope_theta"] ** exponents, 1.0
