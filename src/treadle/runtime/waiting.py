"""Waiting for workers. Every wait has a deadline, and the first error arrives with its role, rank and phase."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.errors import InputError, OutOfMemory, WorkerFailed, WorkerLost
from treadle.runtime.host import CallResult

log = logging.getLogger(__name__)

GRACE_SECONDS = 1  # After one rank fails, for the others to say why.
PING_SECONDS = 2
NOTE_SECONDS = 120  # A wait says what it is for after this long, and again each time that it doubles.


class Process(Protocol):
    """A launcher's handle on one worker's `Host`. Its futures hold an exception only if the process has gone."""

    started: Future[CallResult]  # Of `Host.set_up`. Its value is None where workers have no process groups.

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Future[CallResult]:
        """Of `function(host, *args, **kwargs)`."""

    def stack(self) -> Future[str]:
        """Of `Host.stack`, which answers even in the middle of a call."""

    def kill(self) -> None: ...


@dataclass(frozen=True)
class RemoteCall:
    """A call that has been sent to a worker."""

    role: str
    rank: int
    process: Process
    reply: Future[CallResult]
    timeout: float
    silence: float  # How long the process may leave a ping unanswered.

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank}"


def wait(calls: Sequence[RemoteCall], phase: str) -> list[Any]:
    """The calls' results. They may be to several groups."""
    return _Wait(calls, phase).results() if calls else []


def stacks(calls: Sequence[RemoteCall]) -> list[str]:
    """Where the workers' code is now."""
    return list(_Wait(calls, "").stacks().values())


async def result(call: RemoteCall, phase: str) -> Any:
    """`wait` for one call, from an event loop."""
    future = asyncio.wrap_future(call.reply)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())  # `wait` explains it.
    await asyncio.wait([future], timeout=PING_SECONDS)
    results = wait([call], phase) if future.done() else await asyncio.to_thread(wait, [call], phase)
    return results[0]


class _Wait:
    def __init__(self, calls: Sequence[RemoteCall], phase: str) -> None:
        self._calls = calls
        self._phase = phase
        self._timeout = max(call.timeout for call in calls)
        self._pending = {call.reply: call for call in calls}
        self._replies: dict[RemoteCall, CallResult] = {}
        self._dead: dict[RemoteCall, BaseException] = {}
        self._pings: dict[RemoteCall, tuple[Future[str], float]] = {}  # With the time that each was sent.

    @property
    def _failed(self) -> bool:
        return bool(self._dead) or any(reply.failure for reply in self._replies.values())

    def results(self) -> list[Any]:
        start, note = time.monotonic(), NOTE_SECONDS
        deadline = start + self._timeout
        while self._pending and (left := deadline - time.monotonic()) > 0:
            self._collect(min(left, PING_SECONDS))
            if self._failed:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            waited = time.monotonic() - start
            if waited >= PING_SECONDS and self._any_silent():
                break
            if waited > note and self._pending:
                log.warning(f"Waiting for {_names(self._pending.values())} to finish {self._phase}: {note} s so far.")
                note *= 2
        for text in dict.fromkeys(text for reply in self._replies.values() for text in reply.notes):
            log.warning(text)
        if self._pending or self._failed:
            raise self._first_error()
        return [self._replies[call].value for call in self._calls]

    def _collect(self, seconds: float) -> None:
        for reply in futures.wait(self._pending, seconds, futures.FIRST_COMPLETED).done:
            call = self._pending.pop(reply)
            if error := reply.exception():
                self._dead[call] = error
            else:
                self._replies[call] = reply.result()

    def _any_silent(self) -> bool:
        now = time.monotonic()
        for call in self._pending.values():
            ping, sent = self._pings.get(call, (None, now))
            if ping is None or (now - sent >= PING_SECONDS and ping.done()):
                self._pings[call] = (call.process.stack(), now)
            elif now - sent > max(call.silence, PING_SECONDS):
                return True
        return False

    def stacks(self) -> dict[RemoteCall, str]:
        """Of the workers that are still at work, and can say so."""
        asked = {call: call.process.stack() for call in self._pending.values()}
        answered = futures.wait(asked.values(), PING_SECONDS).done
        for call, answer in asked.items():
            if answer in answered and (error := answer.exception()):
                self._dead[self._pending.pop(call.reply)] = error
        return {call: asked[call].result() for call in self._pending.values() if asked[call] in answered}

    def _first_error(self) -> Exception:
        """When a rank dies or freezes, its peers fail too. Their errors follow from that, so they come second."""
        phase = self._phase
        failures = [(call, reply.failure) for call, reply in self._replies.items() if reply.failure]
        failures.sort(key=lambda pair: pair[1].time)
        for call, first in failures[:1]:
            if first.bad_input:
                return InputError(first.text)
            if first.remedy:
                return OutOfMemory(f"{call} failed during {phase}: {first.text}", first.remedy)
        working = self.stacks()
        frozen = [call for call in self._pending.values() if call not in working]
        causes = [f"{call} died during {phase}: {error}" for call, error in self._dead.items()]
        causes += [f"{call} froze during {phase}: its process does not answer." for call in frozen]
        causes += [f"{call} failed during {phase}:\n{failure.text}" for call, failure in failures[:1]]
        lost = [*self._dead, *frozen, *(call for call, failure in failures if failure.lost)]
        if not causes:
            causes = [f"{_names(working)} did not finish {phase} within {self._timeout:g} seconds."]
            lost = list(working)
        places = [
            f"Still at work, {_names(call for call in working if working[call] == stack)}:\n{stack}"
            for stack in dict.fromkeys(working.values())
        ]
        if not lost:
            return WorkerFailed("\n".join(causes), places)
        return WorkerLost("\n".join([*causes, *places]), _ranks(lost), _ranks(working))


def _ranks(calls: Iterable[RemoteCall]) -> set[tuple[str, int]]:
    return {(call.role, call.rank) for call in calls}


def _names(calls: Iterable[RemoteCall]) -> str:
    return ", ".join(sorted(map(str, calls)))
