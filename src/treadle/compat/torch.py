"""What differs between the releases of torch that Treadle supports, and what torch offers under private names only."""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention.varlen import varlen_attn

# Before this option existed, fewer heads of keys than of queries were always accepted.
GROUPED_QUERIES: dict[str, Any] = dict.fromkeys({"enable_gqa"} & set(inspect.signature(varlen_attn).parameters), True)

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
