"""SIGTERM and Ctrl-C. The first asks the run to save and stop. A second stops it at once."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from treadle.errors import Preempted

_AT_ONCE: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Preemption:
    def __init__(self, notice: str = "Saving, then stopping.") -> None:
        self._notice = notice
        self._received: int | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can."""
        wanted = _AT_ONCE if threading.current_thread() is threading.main_thread() else {}
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in wanted}

        def receive(number: int, _: object) -> None:
            self._received = number
            _install(_AT_ONCE)
            with contextlib.suppress(OSError):  # Not through the display, which this may have interrupted.
                os.write(2, f"\n{self._notice} A second signal stops at once.\n".encode())

        _install(dict.fromkeys(wanted, receive))
        try:
            yield
        finally:
            _install(before)

    @property
    def asked(self) -> bool:
        return self._received is not None

    def check(self) -> None:
        if self.asked:
            raise Preempted

    def leave(self) -> NoReturn:
        """As the signal would have."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)
