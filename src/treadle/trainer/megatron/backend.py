"""One stage of a Megatron model as the trainer's `ModelBackend`, run by Megatron's own schedules."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from treadle.accelerator.repeatable import Gather
from treadle.accelerator.transfers import upload
from treadle.checkpoint.tensors import Shard
from treadle.config.roles import TrainConfig
from treadle.errors import InputError
from treadle.model.attention import TreePlan
from treadle.model.context import ContextParallel
from treadle.model.head import Head, Vocabulary
from treadle.model.loading import ModelSource, named_skeleton
from treadle.model.routing import Choices, Routing
from treadle.records import PackedBatch
from treadle.runtime.process_groups import World
from treadle.trainer.backend import Finish, Remedy, agree_on_budget
from treadle.trainer.megatron.adapters import switched_off
from treadle.trainer.megatron.families import check_family
from treadle.trainer.megatron.layers import MicroBatchState
from treadle.trainer.megatron.layout import layout, parameter_shards, stock_tensors
from treadle.trainer.megatron.model import build, stage_layers
from treadle.trainer.megatron.tower import Tower, needs_tower


class MegatronBackend:
    packs = True

    def __init__(
        self, source: ModelSource, config: TrainConfig, dtype: torch.dtype, device: torch.device, world: World
    ) -> None:
        """The text model's weights are all 0."""
        check_family(source.config, config, source.name)
        self.device, self._dtype, self._config, self._world = device, dtype, config, world
        self._source, self._shape = source, source.config
        group, rank = parallel_state.get_context_parallel_group(), parallel_state.get_context_parallel_rank()
        self.context = ContextParallel(group, rank, config.context, multiple=config.tensor)
        self.skeleton = named_skeleton(source, torch.float32)
        self.tensors = stock_tensors(self.skeleton)
        self.model = self.wrapped = build(self.skeleton, config, dtype, device)  # DDP may replace `wrapped`.
        self.held = layout(self.model, self.skeleton, self.tensors)
        for parameter in self.model.parameters():
            parameter.detach().zero_()
        first_layer = stage_layers(source.config, config).start
        self.tower = Tower(source, self.tensors, dtype, device) if needs_tower(source, first_layer) else None
        self._rotary = type(self.skeleton.get_decoder().rotary_emb)(source.config).to(device)
        self._routing: Routing | None = None
        self.can_recompute = config.activation_checkpointing is not True
        self.budget = agree_on_budget(config, source.config, dtype, self.parameters(), self.most)

    def replay_routers(self) -> None:
        routers = {layer.layer_number - 1: layer.mlp.router for layer in self.model.decoder.layers}
        self._routing = Routing(routers, self._shape.num_experts_per_tok)

    def most(self, count: int) -> int:
        return int(self._world.combine(count, dist.ReduceOp.MAX))

    def reduce_memory(self, remedy: Remedy) -> bool:
        return False

    def parameters(self) -> Iterable[Tensor]:
        return [*self.model.parameters(), *(self.tower.parameters() if self.tower else ())]

    def shards(self) -> list[Shard]:
        """All of the model but its adapters, in the compute precision."""
        return parameter_shards(self.held) + self.tower_shards()

    def tower_shards(self) -> list[Shard]:
        return self.tower.shards() if self.tower else []

    def without_adapters(self) -> AbstractContextManager[Any]:
        return switched_off(self.model)

    def run(self, micro_batches: Sequence[PackedBatch], finish: Finish) -> list[Tensor | None]:
        if not micro_batches:
            return []
        if not self._source.whole and any(packed.images for packed in micro_batches):
            raise InputError(f"{self._source.name} reads no images.")
        made: list[Choices] = []

        def forward(remaining: Iterator[PackedBatch], model: Any) -> tuple[Tensor, Any]:
            packed = next(remaining)
            current = self._state(packed)
            made.append(current.choices)
            tokens = upload(packed.tokens[self.context.own(packed)], self.device)
            return model(tokens, current), functools.partial(self._finish, packed, finish)

        with self.tower.vision.remembering() if self.tower else contextlib.nullcontext():
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(micro_batches),
                model=self.wrapped,
                num_microbatches=len(micro_batches),
                seq_length=self.budget.tokens,  # Unused, since each stage tells the next the shape.
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )
        return [self._own_choices(*it) if self._routing else None for it in zip(micro_batches, made, strict=True)]

    def _state(self, packed: PackedBatch) -> MicroBatchState:
        own = self._between_layers(packed)
        given = None if packed.experts is None else upload(packed.experts[own], self.device).long()
        images = self.tower.features(packed.images[own]) if self.tower and packed.images else None
        plan = self.context.plan(TreePlan(packed.branches, self.device))
        return MicroBatchState(plan, self._rope(packed), images, self._routing, Choices(given))

    def _rope(self, packed: PackedBatch) -> tuple[Tensor, Tensor]:
        positions = packed.images.rope if packed.images else packed.positions[None]
        positions = positions[:, None] if (positions != positions[0]).any() else positions[:1]  # Three are M-RoPE's.
        own = upload(np.ascontiguousarray(positions[..., self.context.own(packed)]), self.device)
        cos, sin = self._rotary(own.new_empty(0, dtype=self._dtype), own)
        return cos.transpose(0, 1), sin.transpose(0, 1)

    def _finish(self, packed: PackedBatch, finish: Finish, hidden: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        model, vocabulary = self.model, None
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        if self._config.tensor > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
            start = parallel_state.get_tensor_model_parallel_rank() * len(weight)
            vocabulary = Vocabulary(start, self._shape.vocab_size, parallel_state.get_tensor_model_parallel_group())
        sources = packed.sources[self.context.pairs(packed)] - self.context.own(packed).start
        hidden = Gather(sources, self.device)(hidden[:, 0])
        value = finish(packed, hidden, Head(weight, vocabulary=vocabulary))
        return hidden.new_zeros(()) if value is None else value, torch.ones((), dtype=torch.int, device=self.device), {}

    def _between_layers(self, packed: PackedBatch) -> slice:
        """The tokens that this rank has under sequence parallelism, which are those that its routers see."""
        each = len(packed.tokens) // self._config.span
        start = self.context.own(packed).start + parallel_state.get_tensor_model_parallel_rank() * each
        return slice(start, start + each)

    def _own_choices(self, packed: PackedBatch, choices: Choices) -> Tensor:
        """The routers' own choices, gathered from all the ranks that saw some of the tokens in some of the layers."""
        shape = (len(packed.tokens), self._shape.num_hidden_layers, self._shape.num_experts_per_tok)
        own = torch.zeros(shape, dtype=torch.int32, device=self.device)
        own[self._between_layers(packed), sorted(choices.made)] = choices.own.int()
        for group in (parallel_state.get_model_parallel_group(), self.context.group):
            dist.all_reduce(own, group=group)
        return own.to(torch.int16)
