"""Whether to use Triton's kernels, and the self-check that each fast path must pass on this machine first."""

import importlib.util
import logging
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.accelerator.kinds import accelerator
from treadle.errors import InputError, summary

log = logging.getLogger(__name__)
Results = Sequence[Tensor]


def use_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """True on CUDA and ROCm, unless `TREADLE_KERNELS` says otherwise. Only then import `accelerator.kernels`."""
    forced = os.environ.get("TREADLE_KERNELS") or None
    if forced not in (None, "triton", "torch"):
        raise InputError(f"TREADLE_KERNELS is `{forced}`, but should be triton or torch.")
    if forced == "torch" or (not forced and device.type != "cuda"):
        return False
    if importlib.util.find_spec("triton") is None:
        if forced:
            raise InputError("TREADLE_KERNELS is triton, which is not installed. Run `pip install triton`.")
        log.warning("Triton is not installed, so the plain paths run, which are correct but slower.")
        return False
    import triton

    interpreted = triton.knobs.runtime.interpret
    if interpreted and device.type != "cpu":
        raise InputError(f"TRITON_INTERPRET is for a CPU. Unset it, or hide the GPU with {accelerator().visible}=.")
    if not interpreted and device.type == "cpu":
        raise InputError("TREADLE_KERNELS is triton, but there is no GPU. Set TRITON_INTERPRET=1 to run them on a CPU.")
    if interpreted and dtype == torch.bfloat16:
        raise InputError("Triton's interpreter has no bf16. Use precision=fp32.")
    return True


def trusted(name: str, dtype: torch.dtype, trial: Callable[[], tuple[Results, Results]]) -> bool:
    """Whether a fast path matches its reference. `trial` returns both results. A mismatch or an error is logged."""
    try:
        pairs = [(fast.float(), plain.float()) for fast, plain in zip(*trial(), strict=True)]
        errors = [(fast - plain).norm() / plain.norm().clamp(min=1e-20) for fast, plain in pairs]
        error = torch.stack(errors).max().item()
    except torch.OutOfMemoryError:
        raise
    except Exception as problem:  # Compilers and drivers each have their own kinds.
        log.debug(f"The trial of {name} raised.", exc_info=True)
        cause = f"it failed with {summary(_first_cause(problem))}"
    else:
        limit = 1e-4 if dtype == torch.float32 else 0.03
        if error <= limit:
            return True
        cause = f"it is {error:.2g} from the reference, and rounding explains {limit:g}"
    log.warning(f"Going on without {name}, which is correct but slower, because {cause}.")
    return False


def _first_cause(error: BaseException) -> BaseException:
    """Triton wraps an error in one that starts with only a place in the source."""
    return _first_cause(error.__cause__) if error.__cause__ else error


def noise(*shape: int, like: Tensor) -> Tensor:
    """Random input for a self-check. It is the same every time, and leaves torch's global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(like.device, like.dtype)
