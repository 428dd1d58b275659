"""Megatron's DDP and distributed optimizer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import optimizer as megatron
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from treadle.checkpoint.export import MOMENTS, WEIGHTS
from treadle.checkpoint.tensors import Shard
from treadle.compat.megatron import copy_masters_to_model, shard_start
from treadle.config.optimizer import OptimizerConfig
from treadle.runtime.process_groups import World
from treadle.trainer.backend import clipping
from treadle.trainer.megatron.layout import LocalParameter

_ROW = 1024  # One fp32 sum over a whole embedding would lose the fourth digit.


class MegatronOptimizer:
    def __init__(self, model: Any, trained: Sequence[LocalParameter], config: OptimizerConfig, world: World) -> None:
        self._max_norm, self._world = config.max_grad_norm, world
        # Without expert parallelism, Megatron takes experts for dense layers, which tensor-parallel ranks do not share.
        for held in (it for it in trained if it.expert):
            vars(held.parameter)["allreduce"] = False
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.ddp = DistributedDataParallel(model.config, options, model)
        settings = megatron.OptimizerConfig(
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            clip_grad=0.0,
            bf16=model.config.params_dtype != torch.float32,  # Its `fp16` would only add a loss scale of its own.
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._chain = megatron.get_megatron_optimizer(settings, [self.ddp], use_gloo_process_groups=False)
        self._parts = [it for it in self._chain.chained_optimizers if getattr(it, "optimizer", None)]
        self._updates = torch.zeros((), device=trained[0].parameter.device)
        self._masters = list(self._find_masters(trained))
        self.ddp.zero_grad_buffer()

    def _find_masters(
        self, trained: Sequence[LocalParameter]
    ) -> Iterator[tuple[LocalParameter, int, Tensor, dict[str, Tensor]]]:
        """Each parameter shard that this rank updates: where it starts, its master weights and Adam's state."""
        for part in self._parts:
            for held in (it for it in trained if it.parameter in part.model_param_group_index_map):
                group, order = part.model_param_group_index_map[held.parameter]
                master = part.optimizer.param_groups[group]["params"][order]
                state = part.optimizer.state[master]
                # Made now and not at the first step, so that a checkpoint always has somewhere to load them.
                state |= {kind: torch.zeros_like(master) for kind in MOMENTS}
                if isinstance(part.optimizer, torch.optim.Adam):  # Transformer Engine's counts by group.
                    state["step"] = torch.zeros(())
                yield held, shard_start(part, held.parameter), master, state

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float = 1.0) -> float:
        finalize_model_grads([self.ddp])
        self._chain.prepare_grads()
        gradients = [(held, master.grad) for held, _, master, _ in self._masters if master.grad is not None]
        rows = [it for held, gradient in gradients if not held.repeated for it in _in_rows(gradient)]
        squares = sum(torch.linalg.vector_norm(it, dim=-1).double().square().sum() for it in rows)
        norm = math.sqrt(self._world.combine(float(squares))) / loss_scale
        if math.isfinite(norm):
            if (factor := clipping(norm, self._max_norm) / loss_scale) != 1:
                for _, gradient in gradients:
                    gradient.mul_(factor)
            for group in self._chain.param_groups:
                group["lr"] = lr
            self._chain.step_with_ready_grads()
            self._updates += 1
        self.zero_grad()
        return norm

    def shards(self, kinds: Sequence[str] = (WEIGHTS, *MOMENTS)) -> list[Shard]:
        shards: list[Shard] = []
        for held, start, master, state in self._masters:
            for kind in kinds:
                shards += held.shards(
                    (master if kind == WEIGHTS else state[kind]).detach(), start, f"{kind.rstrip('/')}/"
                )
        return [*shards, Shard("updates", (), (), self._updates)]

    def state(self) -> list[Tensor]:
        # In fp32 a master is a view of the parameter itself.
        masters = [master for held, _, master, _ in self._masters if held.parameter.dtype != torch.float32]
        return [*masters, *(state[kind] for *_, state in self._masters for kind in MOMENTS)]

    def buffers(self) -> list[Tensor]:
        return [it.grad_data for it in (*self.ddp.buffers, *self.ddp.expert_parallel_buffers)]

    @torch.no_grad()
    def loaded(self) -> None:
        for *_, state in self._masters:
            state.get("step", torch.zeros(())).fill_(self._updates.item())
        for part in self._parts:
            for group in () if isinstance(part.optimizer, torch.optim.Adam) else part.optimizer.param_groups:
                group["step"] = int(self._updates)
            copy_masters_to_model(part)
        self.ddp.start_param_sync(force_sync=True)
        self.zero_grad()

    def allocate_gradients(self) -> None:
        """DDP's buffers are always there."""

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self._chain.zero_grad()


def _in_rows(flat: Tensor) -> tuple[Tensor, Tensor]:
    whole = len(flat) // _ROW * _ROW
    return flat[:whole].view(-1, _ROW), flat[whole:]
