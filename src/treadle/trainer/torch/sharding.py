"""One model over several ranks, with FSDP2: sharded within a node, and replicated across nodes.

Ranks that are next to each other share a tensor-parallel group, and those groups a context-parallel one.
"""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from treadle.accelerator.matmul import use_fastest
from treadle.compat.glibc import unmapping_large_blocks
from treadle.compat.torch import reset_fsdp
from treadle.compat.transformers import declared_layers, parallelize
from treadle.config.roles import TrainConfig
from treadle.errors import InputError
from treadle.model.context import NO_CONTEXT_PARALLEL, ContextParallel
from treadle.model.loading import ModelSource, load_policy, named_skeleton
from treadle.model.lora import tensor_parallel_parts
from treadle.model.policy import Policy, probe
from treadle.model.shards import ShardLoader
from treadle.runtime.process_groups import World

Prepare = Callable[[Any], Mapping[str, Tensor]]  # Chooses what trains, and returns the tensors that it has added.


class Ranks:
    """The collectives of a trainer's ranks. This base class is for a single rank, which needs none."""

    shards = 1
    averaged = 1  # What FSDP divides the gradients by. We want their sum.
    first = True
    context = NO_CONTEXT_PARALLEL

    def most(self, count: int) -> int:
        return count

    def sum(self, value: float) -> float:
        return value

    def copies(self, tensor: Tensor) -> int:
        """How many ranks hold each of its elements."""
        return 1

    def settle(self, model: nn.Module) -> None:
        """Reshard the parameters that a forward pass gathered, if no backward pass follows."""

    def load(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, trains: bool, adapt: Prepare | None = None
    ) -> Policy:
        """Load a policy that computes in `dtype`. Weights that never train are stored in that dtype alone."""
        policy = load_policy(source, dtype, device, adapt)
        return policy if trains or adapt else policy.requires_grad_(False)


SINGLE_RANK = Ranks()


class ShardedRanks(Ranks):
    def __init__(self, world: World, config: TrainConfig, device: torch.device) -> None:
        self._world, self._device, self.first = world, device, world.rank == 0
        self.averaged = world.size // config.tensor
        self.shards = _shards(config, world)
        copies, inside = self.averaged // self.shards, self.shards * config.tensor
        dense = _mesh(device, replicate=copies, shard=self.shards, tp=config.tensor)
        fsdp = ("replicate", "shard") if copies > 1 else ("shard",)
        self._mesh, self._tensor = dense[fsdp], dense["tp"]
        self._expert = self._expert_shards = None
        self._expert_degree = config.expert
        if config.expert > 1:
            sparse = _mesh(device, replicate=copies, shard=inside // config.expert, ep=config.expert)
            self._expert_shards, self._expert = sparse[fsdp], sparse["ep"]
        if config.context > 1:
            data = self.averaged // config.context
            context = _mesh(device, data=data, context=config.context, tp=config.tensor)["context"]
            self.context = ContextParallel(context.get_group(), context.get_local_rank(), config.context)

    def most(self, count: int) -> int:
        return int(self._world.combine(count, dist.ReduceOp.MAX))

    def sum(self, value: float) -> float:
        return self._world.combine(value)

    def copies(self, tensor: Tensor) -> int:
        assert isinstance(tensor, DTensor)
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return self._world.size // math.prod(size for size, placement in sizes if not placement.is_replicate())

    def settle(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def load(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, trains: bool, adapt: Prepare | None = None
    ) -> Policy:
        """Each rank reads its own shards."""
        stored = torch.float32 if trains else dtype

        def prepare(model: Any) -> Mapping[str, Tensor]:
            model.requires_grad_(trains)
            return adapt(model) if adapt else {}

        model = named_skeleton(source, stored)
        given = prepare(model)
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for experts in parallelize(model, self._tensor, self._expert, tensor_parallel_parts):
            sharded: Any = fully_shard(experts, mesh=self._expert_shards, mp_policy=precision)
            sharded.set_gradient_divide_factor(self.averaged)
            # gloo cannot scale as it reduces. With nobody to reduce with, FSDP would then divide wrongly.
            sharded.set_force_sum_reduction_for_comms(self.shards * self._tensor.size() > self._expert_degree)
        for layer in reversed(_layers(model)):
            fully_shard(layer, mesh=self._mesh, mp_policy=precision)
        # The root keeps the embeddings and the head gathered after its forward pass, which is when the head runs.
        fully_shard(model, mesh=self._mesh, mp_policy=precision, reshard_after_forward=False)
        model.to_empty(device=self._device)
        loader = ShardLoader(source, stored)
        if loader.unreadable:
            loader.fill_from_first_rank(model, prepare)
        else:
            loader.fill(model, given)
        use_fastest(model)
        # A CPU's heap would fragment until it held as much as all the gathered layers.
        with unmapping_large_blocks() if self._device.type == "cpu" else contextlib.nullcontext():
            capabilities = probe(model, dtype, recover=lambda: reset_fsdp(model))
            self.settle(model)
        return Policy(model, capabilities, dtype)


def _layers(model: Any) -> list[nn.Module]:
    """At least one layer to shard. Our backward starts below the root's output, so only a layer's hook reduces."""
    if declared := declared_layers(model):
        return declared
    if stacks := [it for it in model.modules() if isinstance(it, nn.ModuleList) and len(it)]:
        return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))
    raise InputError(f"{model.config.model_type} has no list of layers to shard. Train it with train.devices=1.")


def _mesh(device: torch.device, **sizes: int) -> DeviceMesh:
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _shards(config: TrainConfig, world: World) -> int:
    """Over how many ranks FSDP spreads what one rank of a tensor-parallel group would hold."""
    if config.shards != "auto":
        return config.shards // config.tensor
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    even = world.combine(here, dist.ReduceOp.MAX) == world.combine(here, dist.ReduceOp.MIN)
    fits = even and here > 1 and here % config.tensor == here % config.expert == 0
    return (here if fits else world.size) // config.tensor
