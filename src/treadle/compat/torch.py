"""What differs between the releases of torch that Treadle supports, and what torch offers under private names only."""

import contextlib
import functools
import inspect
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

FSDP_SHARDS_BYTES = torch.__version__ >= "2.13"  # It leaves integer parameters out of its mixed precision.


def grouped_queries(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """The option that allows fewer heads of keys than of queries, in the versions of torch that need one."""
    return dict.fromkeys({"enable_gqa"} & set(inspect.signature(varlen_attn).parameters), True)


_FORMER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def collective_names(name: str) -> list[str]:
    """The methods of a process group under which this torch may ask for a collective."""
    return [it for it in (name, _FORMER_NAMES.get(name)) if it and hasattr(dist.ProcessGroup, it)]


@contextlib.contextmanager
def without_expandable_segments() -> Iterator[None]:
    """CUDA IPC cannot share an expandable segment, so what is allocated in this block gets a plain one."""
    from_environment = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    settings = getattr(torch._C, "_accelerator_getAllocatorSettings", str)() or from_environment
    # Each call resets the settings that it does not name.
    plain = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if plain != settings:
        torch._C._accelerator_setAllocatorSettings(plain)
    try:
        yield
    finally:
        if plain != settings:
            torch._C._accelerator_setAllocatorSettings(settings)


def reset_fsdp(root: Any) -> None:
    """Let a sharded model run again after a forward pass that raised."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    shared = root._get_fsdp_state()._state_ctx
    shared.iter_forward_root = None
    for state in shared.all_states:
        state._training_state = idle = type(state._training_state).IDLE
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            group._training_state = idle
            group.reshard()


def corner(tensor: Tensor) -> tuple[int, ...]:
    """The global offset of this rank's shard of a tensor."""
    if isinstance(tensor, DTensor):
        return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    return (0,) * tensor.ndim


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the module's own `forward` first. Unlike a wrapping module, this renames no parameter."""
    module.forward = functools.partial(wrapper, module.forward)


def is_wrapped(module: nn.Module) -> bool:
    """Whether a module's `forward` has been replaced, by Treadle or by tensor parallelism."""
    return "forward" in vars(module)


@contextlib.contextmanager
def replacing_forwards(forwards: Sequence[tuple[Any, Callable[..., Any]]]) -> Iterator[None]:
    """Replace each module's `forward` for the length of the block. The modules must not be wrapped already."""
    for module, forward in forwards:
        module.forward = forward
    try:
        yield
    finally:
        for module, _ in forwards:
            del module.forward


def change_class(module: nn.Module, subclass: type[nn.Module]) -> None:
    """Change a module's class in place, since FSDP and peft hold on to the module."""
    module.__class__ = subclass


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_has_bf16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def bare_group(
    name: str, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, options: Any
) -> dist.ProcessGroup:
    """A communicator of the back end `name`, outside torch's global state."""
    c10d: Any = dist.distributed_c10d
    if plugin := c10d.Backend._plugins.get(name.upper()):  # As torch_npu registers HCCL.
        asked = c10d._DistributedBackendOptions()
        asked.store, asked.group_rank, asked.group_size, asked.timeout = store, rank, size, timeout
        asked.group_id = store.compare_set("name", "", uuid.uuid4().hex).decode()
        kind, backend = dist.ProcessGroup.BackendType.CUSTOM, plugin.creator_fn(asked, options)
    else:
        make = getattr(c10d, "ProcessGroupGloo" if name == "gloo" else f"ProcessGroup{name.upper()}")
        options = options or (None if name == "gloo" else make.Options())
        if options is not None:
            options._timeout = timeout
        kind, backend = c10d.Backend.backend_type_map[name], make(store, rank, size, options or timeout)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


@contextlib.contextmanager
def choosing_backends(choose: Callable[[str], str]) -> Iterator[None]:
    """Each new process group gets `choose(backend)`. torch lets no registered back end take a built-in one's name."""
    original = dist.distributed_c10d._new_process_group_helper

    def make(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs)
        given.arguments["backend"] = choose(given.arguments["backend"])
        return original(*given.args, **given.kwargs)

    dist.distributed_c10d._new_process_group_helper = make
    try:
        yield
    finally:
        dist.distributed_c10d._new_process_group_helper = original


class ForwardingGroup(dist.ProcessGroup):
    """What torch expects of a group that is written in Python and forwards to another, apart from its collectives."""

    def __init__(self, name: str, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.device = device
        self._name = self._description = name
        self.coalescing = False

    def inner_group(self, purpose: str) -> Any:
        raise NotImplementedError

    def before_coalescing(self) -> None:
        pass

    def _get_backend(self, device: torch.device) -> Any:
        return self.inner_group("_get_backend")._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        self.before_coalescing()
        self.inner_group("coalescing")._start_coalescing(device)
        self.coalescing = True

    def _end_coalescing(self, device: torch.device) -> Any:
        self.coalescing = False
        return self.inner_group("coalescing")._end_coalescing(device)

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group that has any, torch 2.15 attaches a recorder that only its own back ends can take.
        return [torch.device(self.device.type)] if self in dist.distributed_c10d._world.pg_map else []

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
