"""megatron-core's private names, and the patches that let it run without CUDA.

The patches are made in the trainer's own worker processes, and never where there is a GPU.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch


def define_missing_names() -> None:
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 reads it, and only Transformer Engine defines it.


def shard_start(optimizer: Any, parameter: torch.Tensor) -> int:
    """Where this rank's shard of the flattened parameter starts, in a distributed optimizer."""
    return optimizer._get_model_param_range_map(parameter)["param"].start


def copy_masters_to_model(optimizer: Any) -> None:
    optimizer._copy_main_params_to_model_params()


@functools.cache
def run_without(cuda: Any) -> None:
    """Stub out the CUDA calls that megatron-core makes. `cuda` is torch's module of that name."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.compiler.set_stance("force_eager")
    tensor: Any = torch.Tensor
    cuda.current_device = lambda: torch.device("cpu")
    cuda.synchronize = cuda.manual_seed = cuda.set_rng_state = lambda *_, **__: None
    cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.is_current_stream_capturing = lambda: False
    cuda.current_stream = cuda.default_stream = lambda *_: _Idle()
    cuda.stream = lambda _: contextlib.nullcontext()
    with torch.device("meta"):
        torch.empty(0)  # torch notes once which functions `with torch.device` applies to. It must see the real ones.
    for name in ("empty", "zeros", "ones", "tensor", "full", "arange"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    tensor.cuda = lambda self, *_, **__: self
    tensor.record_stream = lambda *_: None
    # The optimizer tells a parameter's precision by the name of its CUDA type.
    tensor.type = _as_if_on(cuda, tensor.type)

    from megatron.core.tensor_parallel import random

    cuda.Stream = cuda.Event = _Idle
    random._set_cuda_rng_state = lambda *_, **__: None
    random._get_cuda_rng_state = cuda.get_rng_state


class _Idle:
    """A stream or an event on which nothing is ever pending."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> Callable[..., "_Idle"]:
        return lambda *_, **__: self


def _on_the_cpu(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def made(*args: Any, **options: Any) -> Any:
        options.pop("pin_memory", None)
        return make(*args, **options | ({"device": "cpu"} if str(options.get("device")).startswith("cuda") else {}))

    return made


def _as_if_on(cuda: Any, convert: Callable[..., Any]) -> Callable[..., Any]:
    def converted(*args: Any, **options: Any) -> Any:
        result = convert(*args, **options)
        return f"{cuda.__name__}.{result.rpartition('.')[2]}" if isinstance(result, str) else result

    return converted
