"""A worker's process groups, which can sleep, and the stores and bare communicators that they are made of.

Communicators hold GPU memory that a colocated engine needs. Destroying a group would leave FSDP, and users, holding a
dead handle. So the handle is a wrapper, and only the communicator that it forwards to is dropped and rebuilt.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, ClassVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from treadle.accelerator.device import (
    gpu_uuid,
    make_room,
    memory_report,
    pick_device,
    release_device_memory,
    synchronize,
)
from treadle.accelerator.kinds import accelerator
from treadle.accelerator.rehearsal import on_host, rehearsing
from treadle.compat.glibc import without_name_servers
from treadle.compat.torch import ForwardingGroup, bare_group, choosing_backends, collective_names
from treadle.errors import InputError
from treadle.system.sockets import host_and_port, listen

log = logging.getLogger(__name__)


def host_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """A store on a socket that is already bound: no other process can take the port, and only `host` is listened on."""
    listener = listen(host, backlog=4096)
    port = listener.getsockname()[1]
    with without_name_servers(host):
        return dist.TCPStore(
            host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def reach_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    with without_name_servers(host):
        return dist.TCPStore(host, port, timeout=timeout)


def use_interface_of(host: str, own: str | None = None) -> None:
    """Left to themselves, gloo and NCCL guess an interface, and may listen on one that faces the world.

    `own` is the GLOO_SOCKET_IFNAME that this node had before it was given the driver's.
    """
    interfaces = psutil.net_if_addrs()
    named = [names for names in (os.environ.pop("GLOO_SOCKET_IFNAME", None), own) if names]
    present = [names for names in named if interfaces.keys() >= set(names.split(","))]
    if present:
        os.environ["GLOO_SOCKET_IFNAME"] = present[0]
    elif named:
        log.warning(f"GLOO_SOCKET_IFNAME is {named[0]}, which the node {host} lacks. gloo uses that address there.")
    for name, addresses in interfaces.items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def connect(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, options: Any = None
) -> dist.ProcessGroup:
    """The accelerator's own back end, or gloo for a CPU. Each store, or prefix of one, serves once."""
    backend = "gloo" if device.type == "cpu" else accelerator().backend
    if backend is None:
        raise InputError(f"{device.type} has no collectives, so it serves only a run in one process.")
    if device.type == "cuda":
        require_distinct(store, rank, size, gpu_uuid(device))
    return bare_group(backend, store, rank, size, device, timeout, options)


def require_distinct(store: dist.Store, rank: int, size: int, gpu: str) -> None:
    """NCCL would hang or crash instead of saying this."""
    store.set(f"gpu/{rank}", gpu)
    gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
    for other, theirs in enumerate(gpus):
        if (first := gpus.index(theirs)) != other:
            raise InputError(f"Ranks {first} and {other} of one NCCL group are both on the GPU {theirs.decode()}.")


BACKEND = "treadle"
_NCCL_BESIDE_GLOO = "treadle_nccl"


_PAIRWISE = ("send", "recv", "recv_anysource")
# In these, sizes differ by rank.
_UNEVEN = ("all_to_all_single", "alltoall", "gather", "gather_single", "scatter", "allgather", "reduce_scatter")
_EVEN = {"all_gather_single", "all_gather_single_coalesced", "allreduce", "allreduce_coalesced", "barrier"}
_EVEN |= {"broadcast", "reduce", "reduce_scatter_single", "reduce_scatter_single_coalesced"}


class SleepingGroup(ForwardingGroup):
    def __init__(
        self, name: str, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, options: Any
    ) -> None:
        super().__init__(name, rank, size, device)
        self._store = store
        self._settings = (rank, size, device, timeout, options)
        self._inner: dist.ProcessGroup | None = None
        self._generation = self._calls = 0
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

    def getBackendName(self) -> str:
        return "gloo" if self.device.type == "cpu" else str(accelerator().backend)

    def before_coalescing(self) -> None:
        issue_pending()

    def inner_group(self, name: str) -> Any:
        if self._inner is None:
            raise RuntimeError(f"{name} was called on process group {self.getGroupName()}, which is asleep.")
        return self._inner

    def _forward(self, name: str, method: str, *args: Any, **kwargs: Any) -> Any:
        collective = getattr(self.inner_group(name), method)
        if name == "all_to_all_single":  # Megatron gives its sizes as arrays.
            args = (*args[:2], *([int(size) for size in sizes] for sizes in args[2:4]), *args[4:])
        tensors = list(_tensors(args))
        if any(tensor.device.type != self.device.type or (rehearsing() and on_host(tensor)) for tensor in tensors):
            raise RuntimeError(f"{name} was given a host tensor on a device group. Use the CPU group, or move it.")
        call = functools.partial(self._run, name, collective, *args, **kwargs)
        if name in ("send", "recv") and (self.device.type != "cpu" or rehearsing()) and not self.coalescing:
            sender, receiver = (self.rank(), args[1]) if name == "send" else (args[1], self.rank())
            return PendingP2P(self.getGroupName(), sender, receiver, call)
        issue_pending()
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


_pending: list["PendingP2P"] = []  # Of all groups: a rank that waits on one may owe a send on another.


class PendingP2P(dist.Work):
    """A send or a receive that waits until something depends on it. All ranks then issue theirs in one order.

    NCCL runs those between two ranks one after the other, so two ranks that each send before they receive deadlock.
    `batch_isend_irecv` avoids that by grouping them, but in torch 2.13 only for torch's own class of process group.
    """

    def __init__(self, group: str, sender: int, receiver: int, issue: Callable[[], Any]) -> None:
        super().__init__()
        self.order = (group, sender, receiver)
        self.issue = issue
        self.work: Any = None
        _pending.append(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        issue_pending()
        return self.work is None or self.work.wait(timeout)

    def is_completed(self) -> bool:
        issue_pending()
        return self.work is None or self.work.is_completed()


def issue_pending() -> None:
    held, _pending[:] = sorted(_pending, key=lambda it: it.order), []
    for it in held:
        it.work = it.issue()
        if rehearsing():  # gloo would run them side by side.
            it.work.wait()
            it.work = None


class World:
    current: ClassVar["World | None"] = None  # One for a process, like torch's default group.

    def __init__(self, device: torch.device, timeout: timedelta, rendezvous: str, options: Any) -> None:
        """Joins the group that the environment describes, as torchrun would have set it. Its store already runs."""
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._device, self._timeout = device, timeout
        self._groups: list[SleepingGroup] = []  # In the order of their making, which is the same on every rank.
        self._beside_gloo: set[SleepingGroup] = set()  # Those that asked for NCCL in a world that is on gloo.
        self._asleep = False
        self._gloo_awake = False  # While asleep.
        store = dist.PrefixStore("control", reach_store(host, port, timeout))
        self._control = connect(store, self.rank, self.size, torch.device("cpu"), timeout)
        dist.Backend.register_backend(BACKEND, self._make_group, extended_api=True, devices=[device.type])
        method = "env://" if rendezvous == "env" else f"tcp://{host_and_port(host, port)}"
        dist.init_process_group(BACKEND, method, timeout, self.size, self.rank, pg_options=options)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(choosing_backends(self._backend_for))
        World.current = self

    def _backend_for(self, asked: str) -> str:
        """So that a group which names NCCL can sleep like the others."""
        if asked != "nccl":
            return asked
        if self._device.type == "cuda":
            return BACKEND
        device = pick_device()
        if device.type != "cuda" and not rehearsing():
            raise InputError("The nccl back end needs a GPU, and this worker's torch sees none.")

        def make(made: Any, options: Any) -> SleepingGroup:
            group = self._make_group(made, options, device)
            self._beside_gloo.add(group)
            return group

        dist.Backend.register_backend(_NCCL_BESIDE_GLOO, make, extended_api=True, devices=[device.type])
        return _NCCL_BESIDE_GLOO

    def _make_group(self, made: Any, options: Any, device: torch.device | None = None) -> SleepingGroup:
        if self._asleep and (device or not self._gloo_awake):
            raise RuntimeError("A process group cannot be made while the others are asleep.")
        # Unless told otherwise, torch gives a subgroup its own default of 30 minutes, not its parent's timeout.
        timeout = self._timeout if made.timeout == dist.default_pg_timeout else made.timeout
        group = SleepingGroup(
            made.group_id, made.store, made.group_rank, made.group_size, device or self._device, timeout, options
        )
        group.open()
        self._groups.append(group)
        return group

    def flush(self) -> None:
        """At the end of each call on a worker."""
        issue_pending()

    def combine(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        """A number reduced over all ranks, on the CPU group. That group never sleeps."""
        issue_pending()
        tensor = torch.tensor([value], dtype=torch.float64)
        self._control.allreduce(tensor, operation).wait()
        return tensor.item()

    def sleep(self) -> None:
        """Close the communicators, in one order on all ranks: overlapping groups would otherwise deadlock.

        In a gloo world that has NCCL groups, only those hold a device's memory, so only those close.
        """
        issue_pending()
        beside_gloo = {group for group in self._beside_gloo if _exists(group)}
        devices = {self._device, *(group.device for group in beside_gloo)}
        for device in devices:
            synchronize(device)
        self._gloo_awake = self.combine(len(beside_gloo)) > 0  # Also a barrier. Some ranks may be in no such group.
        self._asleep = True
        for group in self._groups:
            if group in beside_gloo or not self._gloo_awake:
                group.shutdown()
        for device in devices:
            release_device_memory(device)

    def wake(self) -> None:
        self._groups = [group for group in self._groups if _exists(group)]
        for group in self._groups:
            group.open()
        self._asleep = False

    def close(self) -> None:
        """Destroy all the groups. The process may then join another world."""
        World.current = None
        # torch's registry keeps this object, and a communicator's sockets close only once nothing holds it.
        del self._control
        self._groups, self._beside_gloo = [], set()
        with self._stack:
            if dist.is_initialized():
                dist.destroy_process_group()


def _exists(group: dist.ProcessGroup) -> bool:
    """False once its owner has destroyed it."""
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True
