"""A transformers model as the trainer's `ModelBackend`."""

import contextlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from treadle.accelerator.repeatable import Gather
from treadle.accelerator.transfers import upload
from treadle.compat.transformers import checkpointable_layers
from treadle.config.roles import TrainConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.attention import TreePlan
from treadle.model.fusion import Fusion
from treadle.model.policy import Policy
from treadle.records import PackedBatch
from treadle.trainer.backend import Budget, Finish, Remedy, agree_on_budget, recompute
from treadle.trainer.torch.sharding import SINGLE_RANK, Ranks


class TorchBackend:
    def __init__(self, policy: Policy, config: TrainConfig, ranks: Ranks = SINGLE_RANK) -> None:
        self.policy, self.device, self.packs = policy, policy.device, policy.capabilities.packs
        self.context, self.most, self._ranks = ranks.context, ranks.most, ranks
        if self.context.size > 1 and not policy.capabilities.decodes_packed:
            kind = policy.model.config.model_type
            raise InputError(f"train.context needs the fast path and no linear attention, so {kind} cannot use it.")
        shape = policy.model.config.get_text_config(decoder=True)
        self.budget = agree_on_budget(config, shape, policy.dtype, policy.parameters(), ranks.most)
        self.can_recompute = bool(checkpointable_layers(policy))
        self._fused = contextlib.nullcontext if config.compile is True else Fusion(policy).in_use

    def run(self, micro_batches: Sequence[PackedBatch], finish: Finish) -> list[Tensor | None]:
        with self._fused(), self.policy.vision.remembering() if self.policy.vision else contextlib.nullcontext():
            routes = [self._pass(packed, finish) for packed in micro_batches]
        if not torch.is_grad_enabled():
            self._ranks.settle(self.policy)
        return routes

    def recompute(self) -> None:
        recompute(checkpointable_layers(self.policy))
        self.can_recompute = False

    def reduce_memory(self, remedy: Remedy) -> bool:
        if self._ranks is not SINGLE_RANK:
            return False
        self.budget = Budget(remedy.get("micro_batch_tokens", self.budget.tokens), elastic=False)
        if remedy.get("activation_checkpointing"):
            self.recompute()
        return True

    def parameters(self) -> Iterable[Tensor]:
        return self.policy.parameters()

    def without_adapters(self) -> AbstractContextManager[Any]:
        return lora.switched_off(self.policy)

    def _pass(self, packed: PackedBatch, finish: Finish) -> Tensor | None:
        policy, context, own = self.policy, self.context, self.context.own(packed)
        given = None if packed.experts is None else self._laid_out(packed.experts, packed).flatten(0, 1).long()
        with policy.routing.watching(given) if policy.routing else contextlib.nullcontext() as choices:
            tokens = self._laid_out(packed.tokens, packed)
            images = packed.images and packed.images[own]
            if self.packs:
                plan = context.plan(TreePlan(packed.branches, self.device, packed.images))
                hidden = policy.packed(tokens[0], self._laid_out(packed.positions, packed)[0], plan, images)
            else:
                hidden = policy.run(tokens, images, use_cache=False)[0].flatten(0, 1)
            sources = self._places(packed)[packed.sources[context.pairs(packed)]] - own.start
            value = finish(packed, Gather(sources, self.device)(hidden), policy.head)
            if value is not None:
                (value * self._ranks.averaged).backward()
        return (
            context.gather(choices.own).to(torch.int16)[upload(self._places(packed), self.device)] if choices else None
        )

    def _laid_out(self, values: NDArray[Any], packed: PackedBatch) -> Tensor:
        """This rank's tokens as one row or, on the plain path, as a right-padded row for each branch."""
        tensor = upload(values[self.context.own(packed)], self.device)
        if self.packs:
            return tensor[None]
        return pad_sequence(list(tensor.split([it.length for it in packed.branches])), batch_first=True)

    def _places(self, packed: PackedBatch) -> NDArray[np.int64]:
        """Where each of the micro-batch's tokens is, in those rows end to end."""
        if self.packs:
            return np.arange(len(packed.tokens))
        lengths = [branch.length for branch in packed.branches]
        return np.repeat(np.arange(len(lengths)) * max(lengths), lengths) + packed.positions
