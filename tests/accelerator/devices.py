"""What a CPU can show of a GPU's behaviour: a graph that is recorded and replayed, and when the host would wait."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from treadle.accelerator import transfers

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.is_nonzero, aten.item}


def waits(operation, args):
    """Whether the host needs the device's result to go on."""
    masked = operation.overloadpacket is aten.index and any(it is not None and it.dtype == torch.bool for it in args[1])
    return operation.overloadpacket in WAITING or masked


def record(recorder, function, inputs):
    """As a CUDA graph, it runs no Python of the function again, and each kernel keeps the tensors that it was given."""
    from triton.runtime.interpreter import InterpretedFunction

    steps, launch = [], InterpretedFunction.run

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if waits(operation, args):
                raise RuntimeError(f"{operation} called a synchronizing CUDA operation")
            results = operation(*args, **(kwargs or {}))

            def again():
                for old, new in zip(tree_leaves(results), tree_leaves(operation(*args, **(kwargs or {}))), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

            steps.append(again)
            return results

    def recorded_launch(*args, **kwargs):
        steps.append(lambda: launch(*args, **kwargs))
        with _disable_current_modes():
            steps[-1]()

    with pytest.MonkeyPatch.context() as patch, Recording():
        patch.setattr(InterpretedFunction, "run", recorded_launch)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)  # transformers then skips its checks.
        outputs = function(*inputs)

    def replay():
        for step in steps:
            step()
        return outputs

    return replay


@contextlib.contextmanager
def counted_waits():
    """Gives a list that grows by a name each time that the host would stop for work that it has queued.

    Each operation counts as queued until something has waited for it.
    """
    from triton.runtime.interpreter import InterpretedFunction

    found, clock = [], {"queued": 0, "done": 0}
    launch = InterpretedFunction.run
    start, read = transfers.Download.__init__, transfers.Download.tensors

    def wait(name, until):
        if until > clock["done"]:
            found.append(name)
            clock["done"] = until

    def started(self, *tensors):
        start(self, *tensors)
        self.leaves_at = clock["queued"]

    def arrived(self):
        wait("download", self.leaves_at)
        for copy in (copies := read(self)):
            copy.on_host = True
        return copies

    def unwatched_launch(*args, **kwargs):
        clock["queued"] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            launch(*args, **kwargs)

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if waits(operation, args):
                wait(str(operation), clock["queued"])
            elif not operation.is_view:
                clock["queued"] += 1
            return operation(*args, **(kwargs or {}))

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            # Only NumPy's memory is known to be the host's. Its storage cannot be resized.
            from_host = (
                name == "to" and not args[0].untyped_storage().resizable() and isinstance(args[-1], torch.device)
            )
            blocks = (from_host and not kwargs.get("non_blocking")) or (name == "tensor" and "device" in kwargs)
            if blocks or (name in ("numpy", "tolist", "cpu") and not hasattr(args[0], "on_host")):
                wait(name, clock["queued"])
            return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, Operations(), Copies():
        patch.setattr(transfers.Download, "__init__", started)
        patch.setattr(transfers.Download, "tensors", arrived)
        patch.setattr(InterpretedFunction, "run", unwatched_launch)
        yield found
