"""Two ways to spend less on launching kernels: CUDA graphs for decoding, and `torch.compile` for training."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.accelerator.choice import noise, trusted
from treadle.compat.torch import wrap_forward
from treadle.errors import summary

Function = Callable[..., Sequence[Tensor]]
Replay = Callable[[], Sequence[Tensor]]
log = logging.getLogger(__name__)


def available(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    """Calls a function of tensors. Calling it twice must do no harm, and its results last only until the next call.

    The first recording is also a check. If the function waits for the GPU, or if its first result in a replay on other
    inputs differs from that of an eager call, then `working` is false from there on and every call is eager.
    """

    def __init__(self, working: bool = True) -> None:
        self.working, self._checked = working, False
        self.recordings = self.replays = 0
        self._addresses: list[int] = []
        self._forget()

    def keep_if_unmoved(self, tensors: Iterable[Tensor]) -> None:
        """Drop the graphs if any of these tensors, which the function reads besides its inputs, has a new address."""
        if self.working and (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self._addresses = addresses
            self._forget()

    def call(self, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = tuple(it.shape for it in inputs)
        new = shapes not in self._recorded
        if new and self.working:
            self._record(function, inputs, shapes)
        if not self.working:
            return function(*inputs)
        fixed, replay = self._recorded[shapes]
        for place, value in zip(fixed, inputs, strict=True):
            place.copy_(value)
        outputs = replay()
        self.replays += 1
        if self._checked or new:
            return outputs
        self._checked = True
        eager = function(*inputs)
        # A model whose numbers are not finite is no fault of the graph's.
        replayed, expected = (it[0].float().nan_to_num(0, 0, 0) for it in (outputs, eager))
        if torch.dist(replayed, expected) > 0.01 * expected.norm():
            self._give_up("A replay differs from an eager pass.")
        return eager

    def _record(self, function: Function, inputs: Sequence[Tensor], shapes: tuple[torch.Size, ...]) -> None:
        fixed = [it.clone() for it in inputs]
        try:
            self._recorded[shapes] = fixed, self._recorder.record(function, fixed)
            self.recordings += 1
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._give_up(summary(error))

    def _forget(self) -> None:
        self._recorded: dict[tuple[torch.Size, ...], tuple[Sequence[Tensor], Replay]] = {}
        self._recorder = GraphRecorder()

    def _give_up(self, reason: str) -> None:
        log.warning(f"Decoding without CUDA graphs, which do not work with this model. {reason}")
        self.working = False
        self._forget()


class GraphRecorder:
    """Captures CUDA graphs into one memory pool, which is freed with the last of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def record(self, function: Function, inputs: Sequence[Tensor]) -> Replay:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream()
        mode = torch.cuda.get_sync_debug_mode()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            function(*inputs)  # Triton compiles, and cuBLAS makes this stream's workspace outside the graph's memory.
            stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            torch.cuda.set_sync_debug_mode("error")  # A wait for the GPU then raises before it can spoil the stream.
            try:
                output = function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                graph.capture_end()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return output

        return replay


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """The stream to capture on, since the default stream cannot be captured."""
    return torch.cuda.Stream()


Forward = Callable[..., Any]


class CompiledLayers:
    """The first call of a layer is also run eagerly, forward and backward. If the two differ, all stay eager."""

    def __init__(self, layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self.working: bool | None = None
        self._dtype = dtype
        for layer in layers:
            # Otherwise the compiler autotunes its reductions, which changes their rounding.
            compiled = torch.compile(layer.forward, dynamic=True, options={"deterministic": True})
            wrap_forward(layer, functools.partial(self._call, compiled))

    def _call(self, compiled: Forward, eager: Forward, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or hidden.shape[1] == 1:  # A size of 1 would be compiled apart.
            return eager(hidden, *args, **kwargs)

        def forward_backward(forward: Forward) -> tuple[Tensor, Tensor]:
            # What the trial saves must not be taken for the layer's saved tensors under activation checkpointing.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                given = hidden.detach().requires_grad_()
                output = forward(given, *args, **kwargs)
            output = output[0] if isinstance(output, tuple) else output
            upstream = noise(output.shape[-1], like=output).expand_as(output).contiguous()
            return output.detach(), torch.autograd.grad(output, given, upstream)[0]

        if self.working is None:
            self.working = trusted(
                "torch.compile", self._dtype, lambda: (forward_backward(compiled), forward_backward(eager))
            )
        return (compiled if self.working else eager)(hidden, *args, **kwargs)
