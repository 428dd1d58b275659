"""A process group that outlives its communicator.

Communicators hold GPU memory that a colocated engine needs. Destroying a group would leave FSDP, and users, holding a
dead handle, so the handle is this wrapper, and only what it forwards to is dropped and rebuilt.
"""

import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.compat.torch import collective_names
from treadle.devices.accelerator import make_room, memory_report
from treadle.devices.rehearsal import on_host, rehearsing
from treadle.groups import pairwise
from treadle.groups.communicators import Identity, connect

_PAIRWISE = ("send", "recv", "recv_anysource")
# In these, sizes differ by rank.
_UNEVEN = ("all_to_all_single", "alltoall", "gather", "gather_single", "scatter", "allgather", "reduce_scatter")
_EVEN = ("all_gather_single", "all_gather_single_coalesced", "allreduce", "allreduce_coalesced", "barrier")
_EVEN += ("broadcast", "reduce", "reduce_scatter_single", "reduce_scatter_single_coalesced")  # type: ignore[assignment]


class SleepingGroup(Identity):
    def __init__(
        self, name: str, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, options: Any
    ) -> None:
        super().__init__(name, rank, size, device)
        self._store = store
        self._settings = (rank, size, device, timeout, options)
        self._inner: dist.ProcessGroup | None = None
        self._generation = self._calls = 0
        self._coalescing = False
        self._used: set[str] = set()  # The collectives that this communicator has run.

    def open(self) -> None:
        if self._inner is None:
            self._generation += 1
            self._used = set()
            self._inner = connect(dist.PrefixStore(f"generation{self._generation}", self._store), *self._settings)

    def shutdown(self) -> None:
        inner, self._inner = self._inner, None
        if inner is not None:
            inner.shutdown()

    def abort(self) -> None:
        if self._inner is not None:
            self._inner.abort()

    def _get_backend(self, device: torch.device) -> Any:
        return self._awake("_get_backend")._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        pairwise.issue_held()
        self._awake("coalescing")._start_coalescing(device)
        self._coalescing = True

    def _end_coalescing(self, device: torch.device) -> Any:
        self._coalescing = False
        return self._awake("coalescing")._end_coalescing(device)

    def _awake(self, name: str) -> Any:
        if self._inner is None:
            raise RuntimeError(f"{name} was called on process group {self.getGroupName()}, which is asleep.")
        return self._inner

    def _forward(self, name: str, method: str, *args: Any, **kwargs: Any) -> Any:
        collective = getattr(self._awake(name), method)
        if name == "all_to_all_single":  # Megatron gives its sizes as arrays.
            args = (*args[:2], *([int(size) for size in sizes] for sizes in args[2:4]), *args[4:])
        tensors = list(_tensors(args))
        if any(tensor.device.type != self.device.type or (rehearsing() and on_host(tensor)) for tensor in tensors):
            raise RuntimeError(f"{name} was given a host tensor on a device group. Use the CPU group, or move it.")
        call = functools.partial(self._run, name, collective, *args, **kwargs)
        if name in ("send", "recv") and (self.device.type == "cuda" or rehearsing()) and not self._coalescing:
            sender, receiver = (self.rank(), args[1]) if name == "send" else (args[1], self.rank())
            return pairwise.Held(self.getGroupName(), sender, receiver, call)
        pairwise.issue_held()
        if rehearsing() and name not in _PAIRWISE:
            self._agree(f"{name} {[(t.dtype, t.numel()) for t in tensors]}" if name in _EVEN else name)
        return call()

    def _run(self, name: str, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name not in self._used:  # That is when NCCL takes its memory.
            self._used.add(name)
            make_room(self.device)
        try:
            return collective(*args, **kwargs)
        except RuntimeError as error:
            error.add_note(memory_report(self.device))
            raise

    def _agree(self, call: str) -> None:
        """Wait until every rank has got to its next collective on this group, and see that it is the same one."""
        self._calls += 1
        keys = [f"call/{self._calls}/{rank}" for rank in range(self.size())]
        self._store.set(keys[self.rank()], call)
        try:
            self._store.wait(keys, self._settings[3])
        except dist.DistStoreError:
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RuntimeError(f"Ranks {absent} of group {self.getGroupName()} never came to {call}.") from None
        if len(set(calls := self._store.multi_get(keys))) > 1:
            listing = "; ".join(f"rank {rank}: {theirs.decode()}" for rank, theirs in enumerate(calls))
            raise RuntimeError(f"The ranks of group {self.getGroupName()} issued different collectives: {listing}")
        self._store.delete_key(f"call/{self._calls - 1}/{self.rank()}")  # Everyone has read it by now.


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _forwarding(name: str, method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._forward(name, method, *args, **kwargs)


for _name in (*_PAIRWISE, *_UNEVEN, *_EVEN):
    for _method in collective_names(_name):
        setattr(SleepingGroup, _method, _forwarding(_name, _method))
