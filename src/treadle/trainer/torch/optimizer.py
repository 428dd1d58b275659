"""AdamW and Muon on fp32 master weights, whatever the compute precision, and those tensors by their names on disk."""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.accelerator.device import precise
from treadle.accelerator.transfers import local
from treadle.checkpoint.export import MOMENTS, WEIGHTS, Specs
from treadle.checkpoint.tensors import Shard
from treadle.config.optimizer import OptimizerConfig
from treadle.config.roles import LoraConfig
from treadle.model import lora
from treadle.model.names import Part, boxes, checkpoint_parts, is_first_copy, stored_tensors
from treadle.model.policy import Policy
from treadle.model.quantize import codecs
from treadle.trainer.backend import Stream, clipping
from treadle.trainer.torch.muon import ShardedMuon
from treadle.trainer.torch.sharding import SINGLE_RANK, Ranks


class TorchOptimizer:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        masters: Mapping[str, Tensor],
        config: OptimizerConfig,
        ranks: Ranks = SINGLE_RANK,
        for_muon: Container[str] = (),
    ) -> None:
        """An fp32 parameter is its own master. Any other needs one in `masters`, where its gradients add up."""
        self._ranks = ranks
        self._max_norm = config.max_grad_norm
        self._copies = [(parameters[name], master) for name, master in masters.items()]
        self.masters = {**parameters, **masters}
        for parameter, master in self._copies:
            parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate_into, master))
        self._muon = ShardedMuon({name: it for name, it in self.masters.items() if name in for_muon}, config)
        self._others = {name: it for name, it in self.masters.items() if name not in for_muon}
        self.updates = torch.zeros((), device=next(iter(self.masters.values())).device)  # How many steps it has taken.
        alike = defaultdict(list)  # One fused step cannot span two meshes.
        for master in self._others.values():
            alike[master.ndim > 1, getattr(master, "device_mesh", None)].append(master)
        groups = [{"params": them, "weight_decay": config.weight_decay * decays} for (decays, _), them in alike.items()]
        self._adamw = torch.optim.AdamW(groups or [{"params": []}], betas=config.betas, eps=config.eps, fused=True)
        # Made now and not at the first step, so that a checkpoint always has somewhere to load them.
        for master in self._others.values():
            moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._adamw.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def allocate_gradients(self) -> None:
        """Allocate the gradients up front. On a GPU, those made among a pass's activations would fragment memory."""
        for _, master in self._copies:
            if master.grad is None and not master.is_cpu:
                master.grad = torch.zeros_like(master)

    def zero_grad(self) -> None:
        # A backward pass that raised may have left one on a parameter that has a master.
        for tensor in (*self.masters.values(), *(parameter for parameter, _ in self._copies)):
            tensor.grad = None

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float = 1.0) -> float:
        for master in self.masters.values():
            # AdamW passes over a missing gradient, and then a skipped forward pass would change the result.
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        gradients = [local(master.grad) for master in self.masters.values() if master.grad is not None]
        copies = [self._ranks.copies(master) for master in self.masters.values()]
        squares = torch.stack([_sum_of_squares(it) / n for it, n in zip(gradients, copies, strict=True)]).sum().item()
        norm = math.sqrt(self._ranks.sum(squares)) / loss_scale
        if math.isfinite(norm):
            if (factor := clipping(norm, self._max_norm) / loss_scale) != 1:
                for gradient in gradients:
                    gradient.mul_(factor)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self._muon.step(lr)
            self.updates += 1
            self._copy_out()
        self.zero_grad()
        return norm

    def moments(self, kind: str) -> dict[str, Tensor]:
        """Muon has only the first."""
        adamw = {name: self._adamw.state[master][kind] for name, master in self._others.items()}
        return adamw | (self._muon.momenta if kind == MOMENTS[0] else {})

    def state(self) -> list[Tensor]:
        return [*(master for _, master in self._copies), *(m for kind in MOMENTS for m in self.moments(kind).values())]

    def buffers(self) -> list[Tensor]:
        return []

    @torch.no_grad()
    def loaded(self) -> None:
        """After the masters, the moments and `updates` have been overwritten."""
        for state in self._adamw.state.values():
            state["step"].copy_(self.updates)
        self.zero_grad()
        self._copy_out()

    def _copy_out(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)


def _accumulate_into(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _sum_of_squares(gradient: Tensor) -> Tensor:
    # Row by row, because one fp32 sum over a whole embedding loses the fourth digit.
    return precise(torch.linalg.vector_norm(gradient, dim=-1)).square().sum()


class TorchState:
    def __init__(
        self, policy: Policy, plain: Any, optimizer: TorchOptimizer, ranks: Ranks, adapters: LoraConfig | None
    ) -> None:
        """`plain` is the policy's model or, if that computes any of its weights, an empty one that does not."""
        self.first = ranks.first
        self._policy = policy
        self._optimizer = optimizer
        self._lora = adapters
        self._own = stored_tensors(policy.model)
        self._codecs = codecs(policy.model)
        self._adapters = lora.adapter_tensors(policy.model)
        self._masters = self._own | ({} if adapters else optimizer.masters)
        self._parts = checkpoint_parts(plain) | {name: [Part.whole(name, it)] for name, it in self._adapters.items()}

    def shards(self) -> list[Shard]:
        groups = {WEIGHTS: self._adapters or self._masters, **{f"{it}/": self._optimizer.moments(it) for it in MOMENTS}}
        shards = [Shard("updates", (), (), self._optimizer.updates)]
        for prefix, tensors in groups.items():
            shards += [Shard(prefix + part.name, part.geometry[0], *box) for part, box in boxes(tensors, self._parts)]
        return shards

    def served(self, merged: bool = True) -> tuple[Specs, Stream]:
        # A sharded parameter is the fp32 master, and is cast each time it is gathered.
        return self._whole(self._own, self._policy.dtype, merged)

    def adapters(self) -> tuple[Specs, Stream]:
        return self._whole(self._adapters, None)

    def owned(self) -> list[Shard]:
        firsts = {name: tensor for name, tensor in self._own.items() if is_first_copy(tensor)}
        return [Shard(part.name, part.geometry[0], *box) for part, box in boxes(firsts, self._parts)]

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        return self._whole(self._adapters if adapter else self._masters, None)

    def _whole(
        self, tensors: Mapping[str, Tensor], wire_dtype: torch.dtype | None, merged: bool = True
    ) -> tuple[Specs, Stream]:
        dtypes = {
            name: wire_dtype if wire_dtype and isinstance(it, DTensor) else it.dtype for name, it in tensors.items()
        }
        dtypes |= {name: codec.dtype for name, codec in self._codecs.items()}

        def stream() -> Stream:
            for name, tensor in tensors.items():
                codec = self._codecs.get(name)
                whole = codec(_gathered(tensor, tensor.dtype)) if codec else _gathered(tensor, dtypes[name])
                factors = lora.factor_names(name)
                if merged and self._lora and factors[0] in self._adapters:
                    down, up = (_gathered(self._adapters[factor], torch.float32) for factor in factors)
                    whole = lora.merged(self._policy.model, name, whole, down, up, self._lora)
                whole = whole.contiguous()
                yield from ((part.name, part.of(whole)) for part in self._parts[name])

        return {part.name: (part.geometry[0], dtypes[name]) for name in tensors for part in self._parts[name]}, stream()


def _gathered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
