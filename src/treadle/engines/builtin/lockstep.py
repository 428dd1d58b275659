"""Tensor parallelism for the built-in engine: each rank has a scheduler, and rank 0 broadcasts its calls.

Their logits are bit-identical, so they draw the same tokens. The calls go over a socket and not a process group,
since a follower may wait for the next one for any length of time.
"""

import secrets
import tempfile
import threading
from concurrent.futures import Executor
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch.distributed as dist

from treadle.engines.builtin.scheduler import Scheduler
from treadle.engines.sample import Sample
from treadle.records import FinishReason


def connect(group: Any) -> list[Connection]:
    """On rank 0, a connection to each other rank. On the others, one to rank 0. They are all on one node."""
    if dist.get_rank(group) > 0:
        invitation = [None, None]  # The listener's address and key.
        dist.broadcast_object_list(invitation, group=group, group_src=0)
        return [Client(str(invitation[0]), authkey=invitation[1])]
    key = secrets.token_bytes()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        Listener(f"{folder}/socket", backlog=64, authkey=key) as listener,
    ):
        dist.broadcast_object_list([listener.address, key], group=group, group_src=0)
        return [listener.accept() for _ in range(dist.get_world_size(group) - 1)]


class Leading:
    """Wraps rank 0's scheduler, and sends each call to the other ranks."""

    def __init__(self, scheduler: Scheduler, followers: list[Connection]) -> None:
        self._scheduler = scheduler
        self._followers = followers

    def add(self, sample: Sample) -> None:
        self._broadcast("add", sample.request)
        self._scheduler.add(sample)

    def remove(self, sample: Sample) -> None:
        self._broadcast("remove", sample.request.id)
        self._scheduler.remove(sample)

    def flush(self) -> None:
        self._broadcast("flush")
        self._scheduler.flush()

    def reset(self) -> None:
        self._broadcast("reset")
        self._scheduler.reset()

    def step(self, version: int) -> list[tuple[Sample, FinishReason]]:
        self._broadcast("step", version)
        return self._scheduler.step(version)

    def _broadcast(self, *call: Any) -> None:
        for follower in self._followers:
            follower.send(call)


def follow(scheduler: Scheduler, leader: Connection, executor: Executor) -> None:
    samples: dict[str, Sample] = {}

    def execute(method: str, *arguments: Any) -> None:
        if method == "add":
            arguments = (samples.setdefault(arguments[0].id, Sample(arguments[0])),)
        elif method == "remove":
            arguments = (samples.pop(arguments[0]),)
        elif method == "reset":
            samples.clear()
        for sample, _ in getattr(scheduler, method)(*arguments) or ():
            del samples[sample.request.id]

    def listen() -> None:
        while True:
            executor.submit(execute, *leader.recv())

    threading.Thread(target=listen, daemon=True).start()
