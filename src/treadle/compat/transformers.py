"""What transformers offers under private names only."""

from typing import Any

from torch import Tensor


def are_gated_experts(module: Any) -> bool:
    """Whether it computes down(gate(gate_up(x))) for each chosen expert, with all the experts on this device."""
    return getattr(module, "has_gate", False) and not (module.has_post_expert_norm or module._is_expert_parallel)


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)
