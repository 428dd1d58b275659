"""One model over several ranks, with FSDP2: sharded within a node, and replicated across nodes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from treadle.devices.matmul import use_fastest
from treadle.groups.world import World
from treadle.model.loading import Adapt, empty_model, load_model, load_policy
from treadle.model.policy import Policy
from treadle.model.probe import probe
from treadle.model.source import ModelSource


class Ranks:
    """What the ranks of a trainer must do together. This one is for a single rank, where that is nothing."""

    size = 1
    shards = 1
    first = True

    def most(self, count: int) -> int:
        return count

    def sum_over_shards(self, value: float) -> float:
        return value

    def settle(self, model: nn.Module) -> None:
        """Put back what a forward pass gathered, if no backward pass follows."""

    def gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A whole parameter. Where it has to travel, it is cast to `dtype` first."""
        return tensor.detach()

    def first_row(self, tensor: Tensor) -> int:
        """Of those that this rank holds."""
        return 0

    def load(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, trains: bool, adapt: Adapt | None = None
    ) -> Policy:
        """To compute in `dtype`. If its own weights never train, that is all that they are stored in."""
        policy = load_policy(source, dtype, device, adapt)
        return policy if trains or adapt else policy.requires_grad_(False)


ALONE = Ranks()


class ShardedRanks(Ranks):
    def __init__(self, world: World, shards: int, device: torch.device) -> None:
        self.size, self.shards, self.first = world.size, shards, world.rank == 0
        self._world = world
        self._device = device
        shape, names = (self.size // shards, shards), ("replicate", "shard")
        start = 0 if self.size > shards else 1
        self._mesh: DeviceMesh = init_device_mesh(device.type, shape[start:], mesh_dim_names=names[start:])

    def most(self, count: int) -> int:
        return int(self._world.combine(count, dist.ReduceOp.MAX))

    def sum_over_shards(self, value: float) -> float:
        return self._world.combine(value) / (self.size // self.shards)

    def settle(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(dtype).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def first_row(self, tensor: Tensor) -> int:
        return self._world.rank % self.shards * -(-len(tensor) // self.shards) if isinstance(tensor, DTensor) else 0

    def load(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, trains: bool, adapt: Adapt | None = None
    ) -> Policy:
        """Rank 0 reads the checkpoint into host memory and hands it out. No device ever holds more than its shard."""
        stored = torch.float32 if trains else dtype
        model, loaded = empty_model(source, stored), load_model(source, stored) if self.first else None
        for copy in filter(None, (model, loaded)):
            copy.requires_grad_(trains)
            if adapt:
                adapt(copy)
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in reversed([m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]):
            fully_shard(layer, mesh=self._mesh, mp_policy=precision)
        # The root keeps the embeddings and the head gathered after its forward pass, which is when the head runs.
        fully_shard(model, mesh=self._mesh, mp_policy=precision, reshard_after_forward=False)
        model.to_empty(device=self._device)
        self._fill(model, loaded)
        use_fastest(model)
        abilities = probe(model, dtype, recover=model.reset_iter_state)
        self.settle(model)
        return Policy(model, abilities, dtype)

    @torch.no_grad()
    def _fill(self, model: Any, loaded: Any) -> None:
        values = dict([*loaded.named_parameters(), *loaded.named_buffers()]) if loaded else {}
        for name, target in [*model.named_parameters(), *model.named_buffers()]:
            whole = torch.empty(target.shape, dtype=target.dtype, device=self._device)
            if loaded:
                whole.copy_(values[name])
            dist.broadcast(whole, 0)
            sharded = isinstance(target, DTensor)
            target.copy_(
                distribute_tensor(whole, self._mesh, target.placements, src_data_rank=None) if sharded else whole
            )
