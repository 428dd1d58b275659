"""This process's place in a group of workers: torch's default group, all groups made from it, and one for control."""

import os
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from treadle.devices.accelerator import release_device_memory, synchronize
from treadle.groups.communicators import connect, reach_store
from treadle.groups.pairwise import issue_held
from treadle.groups.sleeping import SleepingGroup

BACKEND = "treadle"


class World:
    current: ClassVar["World | None"] = None  # One for a process, like torch's default group.

    issue_held = staticmethod(issue_held)  # At the end of a call on a worker, too.

    def __init__(self, device: torch.device, timeout: timedelta, rendezvous: str, options: Any) -> None:
        """Joins the group that the environment describes, as torchrun would have set it. Its store already runs."""
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._device, self._timeout = device, timeout
        self._groups: list[SleepingGroup] = []  # In the order of their making, which is the same on every rank.
        self._asleep = False
        store = dist.PrefixStore("control", reach_store(host, port, timeout))
        self._control = connect(store, self.rank, self.size, torch.device("cpu"), timeout)
        dist.Backend.register_backend(BACKEND, self._make_group, extended_api=True, devices=[device.type])
        method = "env://" if rendezvous == "env" else f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
        dist.init_process_group(BACKEND, method, timeout, self.size, self.rank, pg_options=options)
        World.current = self

    def _make_group(self, made: Any, options: Any) -> SleepingGroup:
        if self._asleep:
            raise RuntimeError("A process group cannot be made while the others are asleep.")
        # Unless told otherwise, torch gives a subgroup its own default of 30 minutes, not its parent's timeout.
        timeout = self._timeout if made.timeout == dist.default_pg_timeout else made.timeout
        group = SleepingGroup(
            made.group_id, made.store, made.group_rank, made.group_size, self._device, timeout, options
        )
        group.open()
        self._groups.append(group)
        return group

    def combine(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        """A number reduced over all ranks, on the CPU group. That group never sleeps."""
        issue_held()
        tensor = torch.tensor([value], dtype=torch.float64)
        self._control.allreduce(tensor, operation).wait()
        return tensor.item()

    def sleep(self) -> None:
        """Close every communicator, in one order on all ranks: overlapping groups would otherwise deadlock."""
        issue_held()
        synchronize(self._device)
        self.combine(0)  # A barrier.
        self._asleep = True
        for group in self._groups:
            group.shutdown()
        release_device_memory(self._device)

    def wake(self) -> None:
        self._groups = [group for group in self._groups if _exists(group)]
        for group in self._groups:
            group.open()
        self._asleep = False


def _exists(group: dist.ProcessGroup) -> bool:
    """False once its owner has destroyed it."""
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True
