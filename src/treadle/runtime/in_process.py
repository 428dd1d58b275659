"""The launcher for one device: a worker is an object in this process, whose exceptions reach the caller."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from treadle.runtime.host import CallResult, Host
from treadle.runtime.waiting import Process
from treadle.runtime.workers import Pool, WorkerSpec

T = TypeVar("T")


class InProcess(Pool):
    """Both the `Runtime` and its one pool."""

    def __init__(self) -> None:
        super().__init__(1, False, contextlib.ExitStack())

    def reserve(self, devices: int, nodes: int | None = None, name: str = "", *, cpu: bool = False) -> Pool:
        assert devices == 1
        return self

    def close(self) -> None:
        self._stack.close()

    def spawn(self, spec: WorkerSpec, rank: int) -> Process:
        return _Direct(Host(spec.worker))

    def host(self, rank: int) -> str:
        return "localhost"

    def can_respawn(self, ranks: Sequence[int]) -> bool:
        return False


class _Direct:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.started = _done(CallResult(None))

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Future[CallResult]:
        value = function(self._host, *args, **kwargs)
        return _done(CallResult(asyncio.run(value) if inspect.iscoroutine(value) else value))

    def stack(self) -> Future[str]:
        return _done("")

    def kill(self) -> None:
        """No process ends, so the worker is asked to free what it holds."""
        if hasattr(self._host.worker, "close"):
            self._host.worker.close()


def _done(value: T) -> Future[T]:
    future = Future[T]()
    future.set_result(value)
    return future
