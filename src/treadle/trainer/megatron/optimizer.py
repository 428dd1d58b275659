"""Megatron's DDP and distributed optimizer, their tensors by their names on disk, and how those are first loaded."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from safetensors import safe_open
from torch import Tensor

from treadle.checkpoint.export import MOMENTS, WEIGHTS, Specs
from treadle.checkpoint.tensors import Shard
from treadle.compat.megatron import copy_masters_to_model, shard_start
from treadle.config.roles import LoraConfig
from treadle.config.schema import OptimizerConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.names import checkpoint_parts
from treadle.model.original import file_of, tensor_files
from treadle.runtime.process_groups import World
from treadle.trainer.backend import Stream
from treadle.trainer.megatron.layout import LocalParameter

_ROW = 1024  # One fp32 sum over a whole embedding would lose the fourth digit.


class MegatronOptimizer:
    def __init__(self, model: Any, trained: Sequence[LocalParameter], config: OptimizerConfig, world: World) -> None:
        self._max_norm, self._world = config.max_grad_norm, world
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.ddp = DistributedDataParallel(model.config, options, model)
        settings = megatron.OptimizerConfig(
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            clip_grad=0.0,
            bf16=model.config.bf16,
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
    def step(self, lr: float) -> float:
        finalize_model_grads([self.ddp])
        self._chain.prepare_grads()
        gradients = [(held, master.grad) for held, _, master, _ in self._masters if master.grad is not None]
        rows = [it for held, gradient in gradients if not held.repeated for it in _in_rows(gradient)]
        squares = sum(torch.linalg.vector_norm(it, dim=-1).double().square().sum() for it in rows)
        norm = math.sqrt(self._world.combine(float(squares)))
        if math.isfinite(norm):
            if self._max_norm and norm > self._max_norm:
                for _, gradient in gradients:
                    gradient.mul_(self._max_norm / norm)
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


def parameter_shards(held: Iterable[LocalParameter]) -> list[Shard]:
    """The parameters as shards. Those of the first data-parallel rank count as saved."""
    dense = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    expert = parallel_state.get_expert_data_parallel_rank()
    return [
        it
        for one in held
        for it in one.shards(one.parameter.detach().view(-1), saved=not (expert if one.expert else dense))
    ]


@torch.no_grad()
def fill(shards: Iterable[Shard], whole: Callable[[Shard], Any]) -> None:
    """`whole` gives something that can be sliced as the tensor would be."""
    for shard in shards:
        shard.tensor.copy_(whole(shard)[shard.box])


@contextlib.contextmanager
def reading(model: str) -> Iterator[Callable[[Shard], Any]]:
    """Gives a reader of a model's safetensors files, from which a rank loads only its own slices."""
    places = tensor_files(model)
    files: dict[str, Any] = {}

    def whole(shard: Shard) -> Any:
        name = shard.name.removeprefix(WEIGHTS)
        try:
            if (file := places.get(name, "model.safetensors")) not in files:
                files[file] = stack.enter_context(safe_open(file_of(model, file), "pt"))
            found = files[file].get_slice(name)
            if tuple(found.get_shape()) != shard.shape:
                raise ValueError(f"It is {found.get_shape()}, and the config says {shard.shape}.")
        except Exception as error:  # The hub and safetensors each have their own kinds.
            raise InputError(f"model: {name} cannot be read from the safetensors files of {model}. {error}") from None
        return found

    with contextlib.ExitStack() as stack:
        yield whole


class MegatronState:
    def __init__(
        self,
        skeleton: Any,
        base: Sequence[LocalParameter],
        adapted: Sequence[LocalParameter],
        optimizer: MegatronOptimizer,
        adapters: LoraConfig | None,
        factors: Specs,
    ) -> None:
        """`skeleton` is transformers' model on the meta device, and `factors` are the adapters' tensors."""
        self.first = dist.get_rank() == 0
        self._skeleton, self._lora, self._factors = skeleton, adapters, factors
        self._shapes = {part.name: part.geometry[0] for parts in checkpoint_parts(skeleton).values() for part in parts}
        self._parameters, self._optimizer, self._like = base, optimizer, base[0].parameter
        self._adapted = adapted

    def shards(self) -> list[Shard]:
        return self._optimizer.shards()

    def served(self) -> tuple[Specs, Stream]:
        return self._model(parameter_shards(self._parameters), self._like.dtype, parameter_shards(self._adapted))

    def exact(self, adapter: bool) -> tuple[Specs, Stream]:
        masters = [replace(it, name=it.name.removeprefix(WEIGHTS)) for it in self._optimizer.shards([WEIGHTS])]
        if adapter:
            gather = self._gatherer(masters)
            return self._factors, ((name, gather(name, *spec)) for name, spec in self._factors.items())
        if self._lora:
            return self._model(parameter_shards(self._parameters), self._like.dtype, masters)
        return self._model(masters, torch.float32, [])

    def _model(self, shards: Sequence[Shard], dtype: torch.dtype, factors: Sequence[Shard]) -> tuple[Specs, Stream]:
        gather = self._gatherer([*shards, *factors])

        def stream() -> Stream:
            for name, shape in self._shapes.items():
                whole = gather(name, shape, dtype)
                names = lora.factor_names(name)
                if self._lora and names[0] in self._factors:
                    down, up = (gather(factor, *self._factors[factor]) for factor in names)
                    whole = lora.merged(self._skeleton, name, whole, down, up, self._lora)
                yield name, whole

        return {name: (shape, dtype) for name, shape in self._shapes.items()}, stream()

    def _gatherer(self, shards: Iterable[Shard]) -> Callable[[str, tuple[int, ...], torch.dtype], Tensor]:
        ours: defaultdict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            ours[shard.name] += [shard] * shard.saved

        def gather(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            whole = torch.zeros(shape, dtype=dtype, device=self._like.device)
            for shard in ours[name]:
                whole[shard.box] = shard.tensor
            dist.all_reduce(whole.view(torch.uint8))  # One rank has each byte, so the sum is bit-identical.
            return whole

        return gather
