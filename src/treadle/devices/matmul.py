"""The fastest way to multiply fp32 matrices on this CPU.

torch's default library reaches half of oneDNN's speed on some processors, and both can be twice as fast for the few
rows of a decoding step when the operands are swapped. The ways differ in rounding, so the choice is measured once for
a machine, cached, and stored with each run.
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

FEW_ROWS = 128
CHOICES = ("default", "default-swapped", "onednn", "onednn-swapped")
Product = Callable[[Tensor, Tensor], Tensor]


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _has_onednn() -> bool:
    try:
        return bool(_onednn(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8)
    except (AttributeError, RuntimeError):
        return False


def _swapped(product: Product, x: Tensor, weight: Tensor) -> Tensor:
    return product(weight, x).T.contiguous()


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for two matrices, outside autograd."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel()):
        return F.linear(x, weight)
    library, _, swap = choice().partition("-")
    multiply: Product = _onednn if library == "onednn" else F.linear
    return _swapped(multiply, x, weight) if swap and len(x) <= FEW_ROWS else multiply(x, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return product(grad, weight.T) if for_x else None, product(grad.T, x.T) if for_weight else None


class Linear(nn.Linear):
    """`nn.Linear` through `product`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not choice().startswith("onednn"):
            return super().forward(input)
        multiply = _Product.apply if torch.is_grad_enabled() else product
        output = multiply(input.flatten(0, -2), self.weight).view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias


def use_fastest(model: nn.Module) -> None:
    """Turn a model's plain fp32 linear layers on the CPU into `Linear`. Their parameters stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = Linear


@functools.cache
def choice() -> str:
    """One of `CHOICES`. `TREADLE_MATMUL` overrides the measurement, to repeat another machine's run."""
    available = CHOICES if _has_onednn() else CHOICES[:2]
    if forced := os.environ.get("TREADLE_MATMUL"):
        if forced not in available:
            raise InputError(f"TREADLE_MATMUL is `{forced}`, but this machine offers: {', '.join(available)}.")
        return forced
    machine = f"{platform.node()} {platform.machine()} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    cached = folder / f"matmul-{hashlib.sha256(machine.encode()).hexdigest()[:16]}"
    measured = None if cached.exists() else _measure("onednn" in available)
    with contextlib.suppress(OSError):  # A read-only home only means measuring each time.
        if measured:
            _write_once(cached, measured)
        if (stored := cached.read_text()) in available:
            return stored
    return measured or _measure("onednn" in available)


def _write_once(path: Path, text: str) -> None:
    """Of several processes that measure at once, the first decides for all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(text)
        draft.flush()
        os.link(draft.name, path)


def _measure(has_onednn: bool) -> str:
    onednn = has_onednn and _clearly_faster(_onednn, F.linear, rows=512, matrices=2)
    multiply: Product = _onednn if onednn else F.linear
    swap = _clearly_faster(functools.partial(_swapped, multiply), multiply, rows=32, matrices=24)
    return CHOICES[2 * onednn + swap]


def _clearly_faster(challenger: Product, holder: Product, rows: int, matrices: int) -> bool:
    """The margin keeps noise from deciding between two that are about as fast."""
    x, weights = torch.ones(rows, 768), [torch.ones(1536, 768) for _ in range(matrices)]

    def seconds(multiply: Product) -> float:
        start = time.perf_counter()
        for weight in weights:
            multiply(x, weight)
        return time.perf_counter() - start

    new, old = zip(*((seconds(challenger), seconds(holder)) for _ in range(7)), strict=True)
    return 1.2 * min(new) < min(old)
