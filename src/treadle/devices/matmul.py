"""The fastest way to multiply fp32 matrices on this CPU.

On some processors torch's default library reaches half of oneDNN's speed, and on others it does so only for the few
rows of a decoding step. The two differ in rounding, so the choice is measured once for a machine, cached, and stored
with each run.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import InputError

FEW_ROWS = 48
CHOICES = {"default": 0, "mixed": FEW_ROWS, "onednn": 2**62}  # Up to how many rows each gives to oneDNN.


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    if x.numel() > FEW_ROWS * x.shape[-1]:
        return linear(x, weight, None, "none", [], "")
    # oneDNN rearranges its second operand on every call, so that had better be the small one.
    transposed = linear(weight, x.flatten(0, -2), None, "none", [], "")
    return transposed.T.contiguous().view(*x.shape[:-1], -1)


def _has_onednn() -> bool:
    try:
        return bool(_onednn(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8)
    except (AttributeError, RuntimeError):
        return False


def _suits_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and 0 < x.numel() <= CHOICES[choice()] * x.shape[-1]


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, outside autograd."""
    return _onednn(x, weight) if _suits_onednn(x) else F.linear(x, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            product(grad.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
        )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _suits_onednn(input):
            return F.linear(input, self.weight, self.bias)
        output = (_Product.apply if torch.is_grad_enabled() else _onednn)(input, self.weight)
        return output if self.bias is None else output + self.bias


def use_fastest(model: nn.Module) -> None:
    """Turn a model's plain fp32 linear layers on the CPU into `Linear`. Their parameters stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = Linear


@functools.cache
def choice() -> str:
    """One of `CHOICES`. `TREADLE_MATMUL` overrides the measurement, to repeat another machine's run."""
    available = list(CHOICES) if _has_onednn() else ["default"]
    if forced := os.environ.get("TREADLE_MATMUL"):
        if forced not in available:
            raise InputError(f"TREADLE_MATMUL is `{forced}`, but this machine offers: {', '.join(available)}.")
        return forced
    if available == ["default"]:
        return "default"
    machine = f"{platform.node()} {platform.machine()} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    cached = folder / f"matmul-{hashlib.sha256(machine.encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError):  # A read-only home only means measuring each time.
        if not cached.exists():
            _write_once(cached, _measure)
        if (stored := cached.read_text()) in available:
            return stored
    return _measure()


def _write_once(path: Path, make_text: Callable[[], str]) -> None:
    """Of several processes that measure at once, the first decides for all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(make_text())
        draft.flush()
        os.link(draft.name, path)


def _measure() -> str:
    """Each threshold is well away from a tie, so that noise does not decide between two that are about as fast."""
    if _speedup(rows=512, matrices=3) > 1.35:
        return "onednn"
    return "mixed" if _speedup(rows=32, matrices=40) > 0.7 else "default"


def _speedup(rows: int, matrices: int) -> float:
    x, weights = torch.ones(rows, 576), [torch.ones(1536, 576) for _ in range(matrices)]

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.perf_counter()
        for weight in weights:
            multiply(x, weight)
        return time.perf_counter() - start

    default, onednn = zip(*((seconds(F.linear), seconds(_onednn)) for _ in range(9)), strict=True)
    return min(default) / min(onednn)
