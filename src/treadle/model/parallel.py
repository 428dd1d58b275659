"""Tensor and expert parallelism by transformers' own plans. All use of its private names for that is in this file."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

# The others leave a rank with rows that are not in one piece.
_STYLES = {"colwise", "rowwise", "unit_colwise", "unit_rowwise", "replicated_with_grad_allreduce", "replicate"}
_STYLES |= {"colwise_gather_output", "colwise_rep", "rowwise_split_input", "rowwise_rep", "mla_kv_a_proj", "all_reduce"}
_PLAIN = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}  # The same, for heads that divide evenly.


def tensor_plan(model: Any) -> dict[str, str]:
    """Of its layers alone, since our head reads the output matrix itself. It is empty if we cannot follow it."""
    plan = {
        name: _PLAIN.get(style, style)
        for name, style in (model.tp_plan or {}).items()
        if "*" in name and ".experts" not in name
    }
    return plan if set(plan.values()) <= _STYLES else {}


def expert_plan(model: Any) -> dict[str, str]:
    return dict(plan) if "ep_dispatch_experts" in (plan := model._ep_plan or {}).values() else {}


def split(model: Any, tensor: DeviceMesh, expert: DeviceMesh | None) -> list[nn.Module]:
    """Returns the modules that hold experts, if those have been spread."""
    if tensor.size() > 1:
        model._mesh_manager = None
        apply_tensor_parallelism(model, tensor, model._expand_parallel_plan(tensor_plan(model)))
    if expert is None or not (plan := model._expand_parallel_plan(expert_plan(model))):
        return []
    apply_expert_parallelism(model, expert, tensor, plan, ep_implementation="all_to_all")
    return [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]


def corner(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's box of a tensor starts."""
    if isinstance(tensor, DTensor):
        return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    return (0,) * tensor.ndim
