"""The fastest way to multiply matrices on this CPU.

On some processors torch's default library reaches half of oneDNN's speed, and on others it loses only in decoding. The
two differ in rounding, so the choice is measured once for a machine, cached, and stored with each run.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.compat.torch import change_class, is_wrapped, onednn_has_bf16, onednn_linear, onednn_pack
from treadle.errors import InputError

CHOICES = ("default", "mixed", "onednn")  # The second has oneDNN for decoding alone.
FEW_ROWS = 48


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return onednn_linear(_rows_first(x), weight)


def _has_onednn() -> bool:
    try:
        return bool(_onednn(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8)
    except (AttributeError, RuntimeError):
        return False


def _rows_first(x: Tensor) -> Tensor:
    """`x.contiguous()`. A channel shuffle is torch's one vectorised transposition, and three times as fast."""
    if x.ndim != 2 or x.is_contiguous() or not x.T.is_contiguous():
        return x.contiguous()
    channels = x.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(channels, x.shape[1]).view(x.shape)


class _Joined(NamedTuple):
    """Linear layers that read one input, as one layer."""

    weight: Tensor
    bias: Tensor | None
    widths: list[int]

    @classmethod
    def of(cls, weight: Tensor, layers: Sequence[nn.Linear]) -> Self:
        widths = [layer.out_features for layer in layers]
        if all(layer.bias is None for layer in layers):
            return cls(weight, None, widths)
        biases: list[Tensor] = [
            torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
        ]
        return cls(weight, torch.cat(biases), widths)


class Packed:
    """Copies of weights in oneDNN's own layout, which it would otherwise make anew for every token.

    They are valid only until the weights change. Weights that would exceed `room` bytes in all are not copied.
    """

    current: ClassVar[ContextVar["Packed | None"]] = ContextVar("packed", default=None)

    def __init__(self, room: int) -> None:
        self._room = room
        self._copies: dict[tuple[int, torch.Size], tuple[Tensor, Tensor | None]] = {}
        self._joined: dict[tuple[nn.Module, ...], _Joined | None] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = self.current.set(self)
        try:
            yield
        finally:
            self.current.reset(token)

    def of(self, weight: Tensor) -> Tensor | None:
        if (key := (weight.data_ptr(), weight.shape)) not in self._copies:
            # Holding the weight keeps any other from taking its address.
            self._copies[key] = weight, self._copy([weight])
        return self._copies[key][1]

    def joined(self, layers: tuple[nn.Module, ...]) -> _Joined | None:
        if layers not in self._joined:
            plain = [layer for layer in layers if type(layer) is Linear and layer.adds_bias_exactly]
            weight = self._copy([layer.weight for layer in plain]) if len(plain) == len(layers) else None
            self._joined[layers] = None if weight is None else _Joined.of(weight, plain)
        return self._joined[layers]

    def _copy(self, weights: Sequence[Tensor]) -> Tensor | None:
        size = sum(weight.nbytes for weight in weights)
        if size > self._room or not _can_pack(weights[0].dtype):
            return None
        self._room -= size
        return _pack(torch.cat(list(weights)) if len(weights) > 1 else weights[0])


def _pack(weight: Tensor) -> Tensor:
    return onednn_pack(weight, FEW_ROWS)


def _can_pack(dtype: torch.dtype) -> bool:
    return choice() != "default" and (dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_has_bf16()))


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, outside autograd."""
    if not (x.is_cpu and x.numel()):
        return F.linear(x, weight)
    if (packed := Packed.current.get()) and (copy := packed.of(weight)) is not None:
        return _onednn(x, copy)
    if x.dtype != torch.float32:
        return F.linear(x, weight)
    return _unpacked(_multiply, x, weight)


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    return _onednn(x, weight) if choice() == "onednn" else F.linear(x, weight)


def _unpacked(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    *leading, width = x.shape
    if x.numel() > FEW_ROWS * width:
        return multiply(x, weight)
    # Both libraries rearrange their second operand on every call, so in decoding that had better be the small one.
    return _rows_first(multiply(weight, x.reshape(-1, width)).T).view(*leading, -1)


def add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """`total += x @ weight.T`, with no temporary where the library can do without."""
    if x.is_cpu and x.dtype == total.dtype == torch.float32 and choice() != "onednn":
        total.addmm_(x, weight.T)
    else:
        total.add_(product(x, weight))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight = weight  # What is saved may come back as a copy, without the gradient.
        return _multiply(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = _multiply(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        factors = grad.flatten(0, -2).T, x.flatten(0, -2).T
        if not ctx.weight.is_leaf or ctx.weight.grad is None:
            return grad_x, _multiply(*factors)
        add_product(ctx.weight.grad, *factors)  # To that of the earlier micro-batches.
        return grad_x, None


class Linear(nn.Linear):
    @property
    def adds_bias_exactly(self) -> bool:
        """In 16 bits, a bias that is added after the matmul would round twice."""
        return self.bias is None or self.bias.dtype == torch.float32

    def forward(self, input: Tensor) -> Tensor:
        if not self.adds_bias_exactly or torch.compiler.is_compiling():  # The compiler makes its own choice.
            return super().forward(input)
        if not torch.is_grad_enabled():
            output = product(input, self.weight)
        elif input.numel() and input.dtype == torch.float32:
            output = _Product.apply(input, self.weight)
        else:
            return super().forward(input)
        return output if self.bias is None else output + self.bias


def linears(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """What each layer makes of `x`. While weights are packed, that takes one matmul."""
    packed = Packed.current.get()
    joined = packed.joined(layers) if packed else None
    if joined is None:
        return [layer(x) for layer in layers]
    output = _onednn(x, joined.weight)
    if joined.bias is not None:
        output += joined.bias
    return output.split_with_sizes(joined.widths, -1) if len(layers) > 1 else (output,)


def limit_caches() -> None:
    """oneDNN keeps code for the last 1,024 shapes, a few hundred MB, and each micro-batch brings new ones."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def use_fastest(model: nn.Module) -> None:
    """Turn a model's plain linear layers on the CPU into `Linear`. Their parameters stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and not is_wrapped(module):
            change_class(module, Linear)


@functools.cache
def choice() -> str:
    """One of `CHOICES`. `TREADLE_MATMUL` overrides the measurement, to repeat another machine's run."""
    available = CHOICES if _has_onednn() else CHOICES[:1]
    if forced := os.environ.get("TREADLE_MATMUL"):
        if forced not in available:
            raise InputError(f"TREADLE_MATMUL is `{forced}`, but this machine offers: {', '.join(available)}.")
        return forced
    if "onednn" not in available:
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
    many, few, weights = torch.ones(512, 576), torch.ones(8, 576), [torch.ones(1536, 576) for _ in range(3)]
    if _beats(lambda: [_onednn(many, it) for it in weights], lambda: [F.linear(many, it) for it in weights]):
        return "onednn"
    copies = [_pack(weight) for weight in weights]
    if _beats(lambda: [_onednn(few, it) for it in copies], lambda: [_unpacked(F.linear, few, it) for it in weights]):
        return "mixed"
    return "default"


def _beats(challenger: Callable[[], object], holder: Callable[[], object]) -> bool:
    """Whether `challenger` is clearly faster. The margin keeps noise from deciding between two of about equal speed."""
    ours, theirs = zip(*([timeit.timeit(it, number=1) for it in (challenger, holder)] for _ in range(9)), strict=True)
    return min(theirs) > 1.25 * min(ours)
