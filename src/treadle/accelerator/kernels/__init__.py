"""Triton's kernels. A CPU install has no Triton, so these are imported only if `choice.use_triton` is true.

A kernel's arguments are pointers and numbers, which are both tensors to Triton, and then its constants in capitals.
"""

import triton
import triton.language as tl

TILE = 2048  # Elements for one program of a kernel that only streams through memory.


def rows_per_program(width: int) -> int:
    return max(1, TILE // triton.next_power_of_2(width))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Written out, since Triton's interpreter lacks libdevice's tanh."""
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
