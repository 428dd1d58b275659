"""An event loop in the background, whose heavy work runs on the thread that waits for it.

The loop has its own thread so that it keeps answering during a forward pass, and so that Treadle can be called where a
loop already runs, as in a notebook. Tensor work stays on one thread because each thread that does any gets its own team
of OpenMP workers, and with more workers than cores they all go to sleep between operations.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")
_CHECK_SECONDS = 0.1
_CLOSE_SECONDS = 10


class Background(Executor):
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # Not a SimpleQueue, whose `get` waits for ever if its timeout runs out during a signal's handler.
        self._work: queue.Queue[Callable[[], None]] = queue.Queue()
        self._thread = threading.Thread(target=self._loop.run_forever, name="treadle-loop", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T], check: Callable[[], None] = lambda: None) -> T:
        return self.wait(self.start(coroutine), check)

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait(self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """Until it ends or `check` raises, this thread does whatever is submitted."""
        future.add_done_callback(lambda _: self._work.put(lambda: None))
        try:
            while not future.done():
                check()
                try:
                    work = self._work.get(timeout=_CHECK_SECONDS)
                except queue.Empty:
                    continue
                work()
            return future.result()
        finally:
            future.cancel()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        self._work.put(work)
        return future

    def cancel_all(self) -> None:
        asyncio.run_coroutine_threadsafe(_cancel_others(), self._loop).result(_CLOSE_SECONDS)

    def close(self) -> None:
        try:
            self.cancel_all()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSE_SECONDS)
            self._loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
