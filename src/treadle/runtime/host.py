"""What runs in each worker's process: it sets the process up, joins the group, and then makes calls on the worker.

Plain methods run one at a time, all on one thread. Coroutines run on the event loop, which therefore always answers.
"""

import asyncio
import contextlib
import inspect
import logging
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from treadle.errors import InputError, OutOfMemory, RunError, WorkerLost
from treadle.system import imports

compute_thread = ThreadPoolExecutor(1, "treadle-compute")


async def compute(function: Callable[..., Any], *args: Any) -> Any:
    """For a coroutine that has tensor work to do."""
    return await asyncio.wrap_future(compute_thread.submit(function, *args))


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    host: str
    scratch: str  # A folder on the node, which the launcher removes.
    visible: Mapping[str, str]  # The variable that lists the group's GPUs here. The worker's own is at its local rank.
    cores: float | None  # What the launcher was told that the node has.
    sharing: int  # How many devices divide the node's cores.

    @classmethod
    def among(
        cls,
        slots: Sequence[tuple[Hashable, str | None]],
        rank: int,
        host: str,
        scratch: str,
        cores: float | None,
        sharing: int,
    ) -> Self:
        """`slots` has each rank's node and GPU."""
        from treadle.accelerator.kinds import accelerator

        nodes = [node for node, _ in slots]
        here = [gpu for node, gpu in slots if node == nodes[rank]]
        return cls(
            rank=rank,
            size=len(slots),
            local_rank=nodes[:rank].count(nodes[rank]),
            local_size=len(here),
            node_rank=list(dict.fromkeys(nodes)).index(nodes[rank]),
            host=host,
            scratch=scratch,
            visible={accelerator().visible: ",".join(filter(None, here))},
            cores=cores,
            sharing=sharing,
        )

    @property
    def variables(self) -> dict[str, str]:
        """Under torchrun's names."""
        ranks = {"RANK": self.rank, "GROUP_RANK": self.node_rank, "LOCAL_RANK": self.local_rank}
        sizes = {"WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.local_size}
        return {name: str(value) for name, value in (ranks | sizes).items()} | {"TREADLE_HOST": self.host}


@dataclass(frozen=True)
class Failure:
    text: str
    bad_input: bool
    time: float
    lost: bool  # What the worker depends on has gone, so it may help to replace it.
    remedy: Mapping[str, int | bool] | None  # That of an `OutOfMemory`.


def failure_of(error: Exception) -> Failure:
    explained = isinstance(error, InputError | RunError)
    text = str(error) if explained else "".join(traceback.format_exception(error)).rstrip()
    remedy = error.remedy if isinstance(error, OutOfMemory) else None
    return Failure(text, isinstance(error, InputError), time.time(), isinstance(error, WorkerLost), remedy)


@dataclass(frozen=True)
class CallResult:
    value: Any
    failure: Failure | None = None
    notes: Sequence[str] = ()  # What Treadle logged meanwhile.


class Host(logging.Handler):
    def __init__(self, make_worker: Any = None) -> None:
        super().__init__(logging.WARNING)
        self._make_worker = make_worker
        self.worker: Any = None
        self.world: Any = None
        self._notes: list[str] = []
        self._mode: Callable[[], Any] = contextlib.nullcontext

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.append(record.getMessage())

    async def invoke(self, payload: bytes) -> CallResult:
        """A pickled (function, args, kwargs). The function is given this host first."""
        value, failure = None, None
        try:
            function, args, kwargs = cloudpickle.loads(payload)
            if function is Host.call and inspect.iscoroutinefunction(getattr(self.worker, args[0])):
                value = await function(self, *args, **kwargs)
            else:
                value = await compute(self.run_here, function, args, kwargs)
        except Exception as error:
            failure = failure_of(error)
        notes, self._notes = self._notes, []
        return CallResult(value, failure, notes)

    def run_here(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._mode():
            value = function(self, *args, **kwargs)
            if self.world:
                self.world.flush()
        return value

    def stack(self) -> str:
        """Where the worker's code is now."""
        frames = [
            sys._current_frames().get(thread.ident or 0) for thread in threading.enumerate() if "compute" in thread.name
        ]
        return "".join(line for frame in frames if frame for line in traceback.format_stack(frame)[4:]).rstrip()

    def set_up(
        self, place: RankInfo, environment: Mapping[str, str], files: Mapping[str, bytes], seconds: float, worker: bytes
    ) -> int:
        """Comes before anything touches CUDA. Rank 0 starts the group's store, and returns its port."""
        logging.getLogger("treadle").addHandler(self)
        own_interface = os.environ.get("GLOO_SOCKET_IFNAME")
        os.environ.update(environment, **place.visible, **place.variables)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # An NCCL error ends the process, not hangs it.
        if files:
            sys.path.append(folder := tempfile.mkdtemp(prefix="files-", dir=place.scratch))
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
        with imports.without_gc():
            import torch

            from treadle.accelerator.device import use_gpu
            from treadle.accelerator.rehearsal import MarkHostTensors, rehearsing
            from treadle.runtime.process_groups import host_store, use_interface_of

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
        cores = min(cores, psutil.cpu_count(logical=False) or cores, int(place.cores or cores))
        torch.set_num_threads(max(1, cores // place.sharing))
        use_gpu(place.local_rank)
        if rehearsing():
            self._mode = MarkHostTensors
        use_interface_of(place.host, own_interface)
        with imports.without_gc():
            self._make_worker = cloudpickle.loads(worker)
        self._timeout = timedelta(seconds=seconds)
        self._store = host_store(place.host, self._timeout) if place.rank == 0 else None
        return self._store.port if self._store else 0

    def join(
        self, host: str, port: int, backend: str | None, rendezvous: str, options: Callable[[], Any] | None
    ) -> None:
        import torch

        from treadle.accelerator.device import pick_device
        from treadle.runtime.process_groups import World

        # The last tells torch that the store is already there, so that no rank tries to bind its port.
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        device = torch.device("cpu") if backend == "gloo" else pick_device()
        if backend == "nccl" and device.type != "cuda":
            raise InputError("The nccl back end needs a GPU, and this worker's torch sees none.")
        self.world = World(device, self._timeout, rendezvous, options() if options else None) if backend else None

    def create(self, args: tuple[Any, ...]) -> None:
        self.worker = self._make_worker(*args)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.worker, method)(*args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(self.worker, *args, **kwargs)

    def sleep(self) -> None:
        if self.world:
            self.world.sleep()

    def wake(self) -> None:
        if self.world:
            self.world.wake()
