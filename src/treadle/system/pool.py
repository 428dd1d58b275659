"""Worker processes that answer calls, and a pool of them. Rewards, agents, checkpoint writers and doctor all use these.

A worker is this file run as a program. It imports a module and calls its `load`, which returns a handler and whatever
the parent should know about it. A plain handler takes one call at a time, on the main thread, where it can use signals.
A coroutine function takes many at once, and they can be cancelled.

A request is a call's id and its arguments, or None to cancel it. A reply is the id, a result, and what went wrong or
None. Loading is the first call.
"""

import asyncio
import contextlib
import gc
import importlib
import inspect
import math
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Protocol

from treadle.errors import InputError, RunError, summary
from treadle.system.imports import pickled
from treadle.system.processes import Child

LOAD_SECONDS = 300  # A worker may import torch, or load a model.
_BEAT_SECONDS = 0.5


class ProcessError(RunError):
    """A call has no result."""


class CallFailed(ProcessError):
    """The handler raised, and the message is its traceback. The worker goes on."""


class LoadFailed(ProcessError):
    """`load` raised, or did not return."""


class TimedOut(ProcessError):
    """A call ran past its time, so the worker was killed."""


class ProcessLost(ProcessError):
    """The worker died or froze, which may be no fault of the call."""


class Supervised(Protocol):
    """A `Child`, on this node or another."""

    @property
    def stopped(self) -> bool: ...

    def kill(self) -> int | None: ...


def start_worker(
    module: str, fd: int, pass_fds: Sequence[int] = (), environment: Mapping[str, str] | None = None, output: int = 2
) -> Child:
    """It answers the calls that arrive on `fd`."""
    return Child([sys.executable, "-Pu", "-m", __name__, module, str(fd)], [fd, *pass_fds], environment, output)


class WorkerProcess:
    """One process. `arguments` is a pickled tuple for `module.load`, and `name` starts the messages about it."""

    def __init__(
        self,
        module: str,
        arguments: bytes,
        name: str = "The worker",
        heartbeats: bool = False,
        pass_fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        output: int = 2,
    ) -> None:
        self._connection, self._child = self._start(module, pass_fds, environment, output)
        self._name = name
        self._sender = ThreadPoolExecutor(1, "treadle-send")  # A send blocks for as long as the worker does not read.
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._quiet_seconds = 0.0
        self.error: ProcessError | None = None  # Why the process ended.
        self.retired = False  # Its pool gives it no more calls.
        self.loaded = self.call(sys.path, arguments, heartbeats)
        threading.Thread(target=self._read, name="treadle-read", daemon=True).start()

    def call(self, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it for the others.
        request = pickle.dumps((id(future), arguments))
        with self._lock:
            if self.error:
                future.set_exception(self.error)
            else:
                self._pending[id(future)] = future
                self._sender.submit(self._connection.send_bytes, request)
        return future

    def cancel(self, future: Future[Any]) -> None:
        """The worker is retired too, since the threads and processes that the call started only end with it."""
        self.retired = True
        with self._lock:
            if not self.error:
                self._sender.submit(self._connection.send, (id(future), None))

    def wait(self, future: Future[Any], seconds: float = math.inf, silence: float | None = None) -> Any:
        """The call's result. A worker is frozen if a signal has stopped it or, given `silence`, by its heartbeats."""
        deadline = time.monotonic() + seconds
        self._quiet_seconds = 0
        while wait([future], min(deadline - time.monotonic(), _BEAT_SECONDS)).not_done:
            self._quiet_seconds += _BEAT_SECONDS  # Not by the clock, which also runs while we are the one held up.
            if time.monotonic() >= deadline:
                self.close(TimedOut(f"{self._name} gave no answer within {seconds:g} seconds, and was killed."))
            elif self._frozen(silence):
                self.close(ProcessLost(f"{self._name} froze, and was killed."))
        return future.result()

    def close(self, error: ProcessError | None = None) -> None:
        """Kills the process and all that it started. The calls under way, and any later ones, fail with `error`."""
        self.error = self.error or error
        status = self._child.kill()
        with self._lock:
            how = "with its parent" if status is None else f"with exit status {status}"
            self.error = self.error or ProcessLost(f"{self._name} died, {how}.")
            while self._pending:
                self._pending.popitem()[1].set_exception(self.error)

    def _start(self, module: str, *options: Any) -> tuple[Connection, Supervised]:
        ours, theirs = Pipe()
        with theirs:
            return ours, start_worker(module, theirs.fileno(), *options)

    def _frozen(self, silence: float | None) -> bool:
        if silence is None:
            return self._child.stopped
        return self._quiet_seconds > silence and (self.loaded.done() or self._child.stopped)

    def _read(self) -> None:
        with self._connection, self._sender, contextlib.suppress(EOFError, OSError), contextlib.closing(self):
            if not self._connection.poll(LOAD_SECONDS):
                self.close(LoadFailed(f"{self._name} did not load within {LOAD_SECONDS} seconds, and was killed."))
            while True:
                self._settle(*self._connection.recv())

    def _settle(self, call_id: int | None, result: Any, problem: str | None) -> None:
        self._quiet_seconds = 0
        if problem is not None and call_id == id(self.loaded):
            self.close(LoadFailed(problem))
        with self._lock:
            if call_id not in self._pending:  # A heartbeat, or too late.
                return
            future = self._pending.pop(call_id)
        if problem is None:
            future.set_result(result)
        else:
            future.set_exception(CallFailed(problem))


class ProcessPool:
    """Up to `size` workers of the user's code, which messages call `name`. They start when they are needed."""

    def __init__(self, name: str, module: str, arguments: tuple[Any, ...], size: int) -> None:
        try:
            self._arguments = pickled(arguments)
        except Exception as error:
            raise InputError(
                f"{name} cannot be sent to a worker process ({summary(error)}). "
                "Open files, locks and clients inside the function."
            ) from None
        self.name = name
        self._module = module
        self._size = size
        self._users: dict[WorkerProcess, int] = {}  # The least recently used comes first.
        self._lock = threading.Lock()
        self._closed = False

    @contextlib.contextmanager
    def worker(self, new: bool = False) -> Iterator[WorkerProcess]:
        """The least busy one, which may still be loading. It is shared only if there are more users than `size`."""
        with self._lock:
            if self._closed:
                raise RunError(f"{self.name}: its workers are closed.")
            serving = [worker for worker in self._users if not worker.retired]
            if new or (len(serving) < self._size and all(self._users[worker] for worker in serving)):
                worker = WorkerProcess(self._module, self._arguments)
            else:
                worker = min(serving, key=self._users.__getitem__)
            self._users[worker] = self._users.pop(worker, 0) + 1
        try:
            yield worker
        finally:
            with self._lock:
                self._users[worker] -= 1
                if worker.error:  # Only now, so that the loss of an idle worker is also seen by a caller.
                    worker.retired = True
                if worker.retired and not self._users[worker]:
                    threading.Thread(target=self._remove, args=(worker,)).start()  # We may be on an event loop.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._users:
                worker.close()

    def _remove(self, worker: WorkerProcess) -> None:
        worker.close()
        with self._lock:
            del self._users[worker]


class _Server:
    """The worker's own side."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def run(self, module: str) -> None:
        call_id, (path, arguments, heartbeats) = self._connection.recv()
        try:
            gc.disable()  # Importing torch makes no garbage, and a fifth of its time would go to looking for some.
            load = importlib.import_module(module).load
            gc.freeze()  # Nor need later collections search it.
            gc.enable()
            sys.path[:] = path  # The parent's, for functions that were pickled by name.
            handler, description = load(*pickle.loads(arguments))
        except InputError as error:
            return self._reply(call_id, problem=str(error))
        except BaseException as error:
            place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in _user_frames(error)[-1:])
            return self._reply(call_id, problem=f"loading it failed{place} with {summary(error)}")
        self._reply(call_id, description)
        if heartbeats:
            threading.Thread(target=self._beat, daemon=True).start()
        if inspect.iscoroutinefunction(handler):
            asyncio.run(self._serve_many(handler))
        while True:
            call_id, arguments = self._connection.recv()
            with self._reporting(call_id):
                self._reply(call_id, handler(*arguments))

    async def _serve_many(self, handler: Callable[..., Any]) -> None:
        async def answer(call_id: int, arguments: Sequence[Any]) -> None:
            with self._reporting(call_id):
                self._reply(call_id, await handler(*arguments))
            del self._tasks[call_id]

        loop = asyncio.get_running_loop()
        reader = ThreadPoolExecutor(1)  # The user's code may fill the loop's own.
        while True:
            call_id, arguments = await loop.run_in_executor(reader, self._connection.recv)
            if arguments is not None:
                self._tasks[call_id] = asyncio.create_task(answer(call_id, arguments))
            elif call_id in self._tasks:
                loop.call_soon(self._tasks[call_id].cancel)  # Once it has started, or it would never reply.

    @contextlib.contextmanager
    def _reporting(self, call_id: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A handler that calls `sys.exit`, or is cancelled, has failed like any other.
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = _user_frames(error) or report.stack[-1:]
            self._reply(call_id, problem="".join(report.format()).rstrip())

    def _beat(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                time.sleep(_BEAT_SECONDS)
                self._reply(None)

    def _reply(self, call_id: int | None, result: Any = None, problem: str | None = None) -> None:
        with self._lock:
            self._connection.send((call_id, result, problem))


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    return [it for it in frames if package not in Path(it.filename).parents and "importlib" not in it.filename]


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(Connection(int(sys.argv[2]))).run(sys.argv[1])
