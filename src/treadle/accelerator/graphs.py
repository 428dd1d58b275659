"""CUDA graphs: a function's kernels are recorded once for each set of input shapes, and then launched in one call."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.errors import summary

PATIENCE = 3  # Calls with the same shapes that run eagerly, before recording seems worth its cost.
Function = Callable[..., Tensor]
Replay = Callable[[], Tensor]
log = logging.getLogger(__name__)


def available(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    """Calls a function of tensors. Calling it twice must do no harm, and its result lasts only until the next call.

    The first recording is also a check. If the function waits for the GPU, or its replay on other inputs differs from
    an eager call, then `working` is false from there on and every call is eager.
    """

    def __init__(self) -> None:
        self.working, self._checked = True, False
        self.forget()

    def forget(self) -> None:
        """Whenever a tensor that the function reads, other than its inputs, moves in memory."""
        self._calls = Counter[tuple[torch.Size, ...]]()
        self._recorded: dict[tuple[torch.Size, ...], tuple[Sequence[Tensor], Replay]] = {}
        self._recorder = Recorder()

    def call(self, function: Function, inputs: Sequence[Tensor]) -> Tensor:
        shapes = tuple(it.shape for it in inputs)
        self._calls[shapes] += 1
        if shapes in self._recorded:
            return self._replay(function, inputs, *self._recorded[shapes])
        if self.working and self._calls[shapes] > PATIENCE:
            fixed = [it.clone() for it in inputs]
            try:
                self._recorded[shapes] = fixed, self._recorder.record(function, fixed, strict=not self._checked)
            except RuntimeError as error:
                self._give_up(summary(error))
        return function(*inputs)

    def _replay(self, function: Function, inputs: Sequence[Tensor], fixed: Sequence[Tensor], replay: Replay) -> Tensor:
        for place, value in zip(fixed, inputs, strict=True):
            place.copy_(value)
        output = replay()
        if self._checked:
            return output
        self._checked, eager = True, function(*inputs)
        if not torch.dist(output.float(), eager.float()) <= 0.01 * eager.float().norm():
            self._give_up("A replay differs from an eager pass.")
        return eager

    def _give_up(self, reason: str) -> None:
        log.warning(f"Decoding without CUDA graphs, which do not work with this model. {reason}")
        self.working = False
        self.forget()


class Recorder:
    """Its graphs share their memory, which is freed with the last of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def record(self, function: Function, inputs: Sequence[Tensor], strict: bool) -> Replay:
        graph, stream, mode = torch.cuda.CUDAGraph(), _side_stream(), torch.cuda.get_sync_debug_mode()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # A wait for the GPU spoils a recording halfway, so a rehearsal finds it first. That also lets cuBLAS make
            # its workspace for this stream outside the graph's memory.
            torch.cuda.set_sync_debug_mode("error" if strict else mode)
            try:
                function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function(*inputs)
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """The default stream cannot be recorded."""
    return torch.cuda.Stream()
