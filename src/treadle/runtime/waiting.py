"""Waiting for workers. Every wait has a deadline, and the first error arrives with its role, rank and phase."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError, OutOfMemory, RunError, WorkerLost
from treadle.runtime.host import CallResult

log = logging.getLogger(__name__)

GRACE_SECONDS = 1  # After one rank fails, for the others to say why.
PING_SECONDS = 2
NOTE_SECONDS = 120  # A wait says what it is for after this long, and again each time that it doubles.


@dataclass(frozen=True)
class RemoteCall:
    """One that has been sent to a worker."""

    role: str
    rank: int
    actor: Any
    reply: Any  # Ray's reference.
    timeout: float
    silence: float  # How long the worker's process may leave a ping unanswered.

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank}"


class _Connected:
    """Any use of Ray after its shutdown would start a new one, so the shutdown lets other threads' waits end first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waits = 0

    def __enter__(self) -> None:
        import ray

        with self._changed:
            if not ray.is_initialized():
                raise RunError("The cluster is closed.")
            self._waits += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._waits -= 1
            self._changed.notify_all()

    def shutdown(self) -> None:
        """After the workers have been killed, which ends every wait for them."""
        import ray

        with self._changed:
            self._changed.wait_for(lambda: not self._waits, 5 * PING_SECONDS)
            ray.shutdown()


connected = _Connected()


def wait(calls: Sequence[RemoteCall], phase: str) -> list[Any]:
    """The calls' results. They may be to several groups."""
    with connected:
        return _Wait(calls, phase).results() if calls else []


def stacks(calls: Sequence[RemoteCall]) -> list[str]:
    """Where the workers' code is now."""
    with connected:
        return list(_Wait(calls, "").stacks().values())


async def result(call: RemoteCall, phase: str) -> Any:
    """`wait` for one call, from an event loop."""
    future = asyncio.wrap_future(call.reply.future())
    future.add_done_callback(lambda done: done.cancelled() or done.exception())  # `wait` explains it.
    await asyncio.wait([future], timeout=PING_SECONDS)
    return (wait([call], phase) if future.done() else await asyncio.to_thread(wait, [call], phase))[0]


class _Wait:
    def __init__(self, calls: Sequence[RemoteCall], phase: str) -> None:
        self._calls = calls
        self._phase = phase
        self._timeout = max(call.timeout for call in calls)
        self._pending = {call.reply: call for call in calls}
        self._replies: dict[RemoteCall, CallResult] = {}
        self._dead: dict[RemoteCall, str] = {}
        self._pings: dict[RemoteCall, tuple[Any, float]] = {}  # Each is a reference, and when it was sent.

    def results(self) -> list[Any]:
        start, note = time.monotonic(), NOTE_SECONDS
        deadline = start + self._timeout
        while self._pending and (left := deadline - time.monotonic()) > 0:
            if self._collect(min(left, PING_SECONDS)):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if (waited := time.monotonic() - start) >= PING_SECONDS and self._any_silent():
                break
            if waited > note and self._pending:
                log.warning(f"Waiting for {_names(self._pending.values())} to finish {self._phase}: {note} s so far.")
                note *= 2
        for text in dict.fromkeys(text for reply in self._replies.values() for text in reply.notes):
            log.warning(text)
        if self._pending or self._dead or any(reply.failure for reply in self._replies.values()):
            raise self._blame()
        return [self._replies[call].value for call in self._calls]

    def _collect(self, seconds: float) -> bool:
        """Take the next reply, if one comes. Returns whether it was bad news."""
        import ray

        for ready in ray.wait(list(self._pending), timeout=seconds)[0]:
            call = self._pending.pop(ready)
            try:
                self._replies[call] = ray.get(ready)
            except ray.exceptions.RayError as error:
                self._dead[call] = str(error).strip().splitlines()[-1]
            return call in self._dead or self._replies[call].failure is not None
        return False

    def _any_silent(self) -> bool:
        import ray

        now = time.monotonic()
        for call in self._pending.values():
            ping, sent = self._pings.get(call, (None, now))
            if ping is None or (now - sent >= PING_SECONDS and ray.wait([ping], timeout=0)[0]):
                self._pings[call] = (call.actor.stack.remote(), now)
            elif now - sent > max(call.silence, PING_SECONDS):
                return True
        return False

    def stacks(self) -> dict[RemoteCall, str]:
        """Of the workers that are still at work, and can say so."""
        import ray

        asked = {call.actor.stack.remote(): call for call in self._pending.values()}
        stacks = {}
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=PING_SECONDS)[0] if asked else ():
            try:
                stacks[asked[answer]] = ray.get(answer)
            except ray.exceptions.RayError as error:
                self._dead[self._pending.pop(asked[answer].reply)] = str(error).strip().splitlines()[-1]
        return stacks

    def _blame(self) -> Exception:
        """When a rank dies or freezes, its peers fail too. Their errors are the echo, so they come second."""
        failures = [(call, reply.failure) for call, reply in self._replies.items() if reply.failure]
        failures.sort(key=lambda pair: pair[1].time)
        if failures and failures[0][1].bad_input:
            return InputError(failures[0][1].text)
        if failures and (remedy := failures[0][1].remedy):
            return OutOfMemory(f"{failures[0][0]} failed during {self._phase}: {failures[0][1].text}", remedy)
        phase, stacks = self._phase, self.stacks()
        frozen = [call for call in self._pending.values() if call not in stacks]
        lines = [f"{call} died during {phase}: {cause}" for call, cause in self._dead.items()]
        lines += [f"{call} froze during {phase}: its process does not answer." for call in frozen]
        lines += [f"{call} failed during {phase}:\n{failure.text}" for call, failure in failures[:1]]
        lost = [*self._dead, *frozen, *(call for call, failure in failures if failure.lost)]
        if not lines:
            lines, lost = [f"{_names(stacks)} did not finish {phase} within {self._timeout:g} seconds."], [*stacks]
        for stack in dict.fromkeys(stacks.values()):
            lines.append(f"Still at work, {_names(c for c in stacks if stacks[c] == stack)}:\n{stack}")
        if not lost:
            return RunError("\n".join(lines))
        return WorkerLost("\n".join(lines), *({(call.role, call.rank) for call in some} for some in (lost, stacks)))


def _names(calls: Any) -> str:
    return ", ".join(sorted(map(str, calls)))
