"""Sends and receives, in an order that cannot deadlock.

NCCL runs those between two ranks one after the other, so two ranks that each send before they receive wait for ever.
`batch_isend_irecv` avoids that by grouping them, but in torch 2.13 only for torch's own class of process group. So
those that come one by one are held back until something depends on them, and all ranks then issue theirs in one order.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from treadle.devices.rehearsal import rehearsing

_held: list["Held"] = []  # Of all groups: a rank that waits on one may owe a send on another.


class Held(dist.Work):
    def __init__(self, group: str, sender: int, receiver: int, issue: Callable[[], Any]) -> None:
        super().__init__()
        self.order = (group, sender, receiver)
        self.issue = issue
        self.work: Any = None
        _held.append(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        issue_held()
        return self.work is None or self.work.wait(timeout)

    def is_completed(self) -> bool:
        issue_held()
        return self.work is None or self.work.is_completed()


def issue_held() -> None:
    held, _held[:] = sorted(_held, key=lambda it: it.order), []
    for it in held:
        it.work = it.issue()
        if rehearsing():  # gloo would run them side by side.
            it.work.wait()
            it.work = None
