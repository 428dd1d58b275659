"""Continuous batching: who runs in each pass. Samples join when there is room, and leave as soon as they end.

Under tensor parallelism each rank has a scheduler, and the first tells the rest its calls. Their logits are
bit-identical, so they draw the same tokens. The calls go over a socket and not a process group, since a follower may
wait for the next one for any length of time.
"""

import secrets
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from treadle.engines.builtin.drafter import Drafter, has_room
from treadle.engines.builtin.sampler import SampledTokens
from treadle.engines.constraint import Constraint
from treadle.engines.sample import Detokenize, Sample
from treadle.records import FinishReason, Request


class Limits(NamedTuple):
    cache_tokens: int
    running: int  # Samples at once.
    longest: int  # Tokens in a request, context included.
    keeps_memory: bool = False  # Whether the cache's memory may stay while it is empty.
    speculates: bool = False


class ModelRunner(Protocol):
    """Runs the model, and owns the cache."""

    def admit(self, sample: Sample) -> bool:
        """Make a place for a sample in the next pass, if there is room."""

    def overfull(self) -> bool:
        """Whether the samples that were admitted lack the room for another token each."""

    def room(self) -> int:
        """How many tokens the next pass could take, drafts included, at little more cost than one. 0 takes no draft."""

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        """Run a pass for all the samples that were admitted. It may return the tokens of the pass before."""

    def release(self, sample: Sample) -> None: ...

    def clear(self) -> None:
        """Release every sample, and empty the cache."""


class Scheduler:
    def __init__(
        self,
        make_runner: Callable[[int], ModelRunner],
        longest: int,
        detokenize: Detokenize,
        max_running: int,
        constrain: Callable[[Request], Constraint],
    ) -> None:
        """`make_runner` is given the most tokens in a request."""
        self._make_runner = make_runner
        self._sized_for = self._longest = longest
        self.runner = make_runner(longest)
        self._detokenize = detokenize
        self._max_running = max_running
        self._constrain = constrain
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []
        self._drafter = Drafter()

    def add(self, sample: Sample) -> None:
        if sample.request.grammar:
            sample.constraint = self._constrain(sample.request)
        self._waiting.append(sample)
        self._longest = max(self._longest, len(sample.request.context) + sample.request.max_tokens)

    def remove(self, sample: Sample) -> None:
        if sample in self._running:
            self._running.remove(sample)
            self.runner.release(sample)
        else:
            self._waiting.remove(sample)
        self._drafter.release(sample)

    def flush(self) -> None:
        """Empty the cache. Running samples keep their tokens, and are computed again."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self.runner.clear()
        self._drafter = Drafter()

    def reset(self) -> None:
        """Forget every sample too."""
        self.flush()
        self._waiting.clear()

    @torch.inference_mode()
    def step(self, version: int) -> list[tuple[Sample, FinishReason]]:
        """One more pass. Returns the samples that have ended."""
        self._schedule()
        ended: dict[Sample, FinishReason] = {}
        for sample, token, logprob in zip(*self._advance(), strict=True):
            if sample not in ended and (reason := sample.add(token, logprob, version, self._detokenize)):
                ended[sample] = reason
        for sample in ended:
            self.remove(sample)
        return list(ended.items())

    def _advance(self) -> SampledTokens:
        room = self.runner.room()
        if not has_room(self._running, room):
            return self.runner.advance(self._running)
        for sample, draft in zip(self._running, self._drafter.drafts(self._running, room), strict=True):
            sample.draft = draft
        drawn = self.runner.advance(self._running)
        for sample in self._running:
            sample.draft = ()
        return drawn

    def _schedule(self) -> None:
        if self._longest > self._sized_for:
            self.flush()
            self._sized_for = self._longest
            self.runner = self._make_runner(self._longest)
        # The newest gives way, so the oldest always finishes: any one request fits in the cache.
        while self.runner.overfull():
            self._waiting.appendleft(self._running.pop())
            self.runner.release(self._waiting[0])
        while self._waiting and len(self._running) < self._max_running and self.runner.admit(self._waiting[0]):
            self._running.append(self._waiting.popleft())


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
