"""SIGTERM and Ctrl-C. The first asks the run to save and stop. A second does what it would have done without us."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

from treadle.errors import Preempted


class Preemption:
    def __init__(self) -> None:
        self._received: int | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can."""
        wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in wanted}

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, handler)

        def receive(number: int, _: object) -> None:
            self._received = number
            restore()
            with contextlib.suppress(OSError):  # Not through the display, which this may have interrupted.
                os.write(2, b"\nSaving, then stopping. A second signal stops at once.\n")

        for number in wanted:
            signal.signal(number, receive)
        try:
            yield
        finally:
            restore()

    @property
    def asked(self) -> bool:
        return self._received is not None

    def check(self) -> None:
        if self.asked:
            raise Preempted

    def leave(self) -> NoReturn:
        """As the signal would have."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
