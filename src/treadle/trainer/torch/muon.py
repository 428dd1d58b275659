"""torch's Muon for a model's hidden matrices, which may be sharded, or stacked as experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.accelerator.transfers import local
from treadle.checkpoint.tensors import Shard
from treadle.compat.torch import corner
from treadle.config.optimizer import OptimizerConfig
from treadle.model import lora


def hidden_matrices(model: Any) -> set[str]:
    """Of a model without adapters: the names of its layers' weights, and of the adapters that those could have."""
    weights = [*lora.linear_weights(model, tower=True), *lora.expert_weights(model)]
    return {name for weight in weights for name in (weight, *lora.factor_names(weight))}


class ShardedMuon:
    def __init__(self, masters: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self._masters = masters
        self._config = config
        self.momenta = {name: torch.zeros_like(master) for name, master in masters.items()}

    def step(self, lr: float) -> None:
        """A matrix is orthogonalised whole, so each rank gathers one at a time, and keeps its share of the result."""
        for name, master in self._masters.items():
            assert master.grad is not None
            weight, gradient, momentum = map(_whole, (master, master.grad, self.momenta[name]))
            for one_expert in zip(*map(_matrices, (weight, gradient, momentum)), strict=True):
                self._step_one(lr, *one_expert)
            if isinstance(master, DTensor):
                box = Shard(name, (), corner(master), local(master)).box
                local(master).copy_(weight[box])
                local(self.momenta[name]).copy_(momentum[box])

    def _step_one(self, lr: float, weight: Tensor, gradient: Tensor, momentum: Tensor) -> None:
        config = self._config
        muon = torch.optim.Muon([weight], lr, config.weight_decay, config.momentum, adjust_lr_fn="match_rms_adamw")
        weight.grad = gradient
        muon.state[weight]["momentum_buffer"] = momentum
        muon.step()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _matrices(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().view(-1, *tensor.shape[-2:]).unbind()
