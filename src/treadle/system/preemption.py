"""SIGTERM and Ctrl-C. The first asks the run to save and stop. A second stops it at once."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from treadle.errors import Preempted

_AT_ONCE: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_asked_elsewhere = threading.Event()
_repeats_allowed = threading.Event()


def ask() -> None:
    """As a first signal would. For another process of the same job, which may have been the only one to get it."""
    _asked_elsewhere.set()


def allow_repeats() -> None:
    """Under a launcher that passes on signals, one can arrive twice. That launcher ends what takes too long."""
    _repeats_allowed.set()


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
            if self._received is not None and _repeats_allowed.is_set():
                return
            self._received, notice = number, self._notice
            if not _repeats_allowed.is_set():
                _install(_AT_ONCE)
                notice += " A second signal stops at once."
            with contextlib.suppress(OSError):  # Not through the display, which this may have interrupted.
                os.write(2, f"\n{notice}\n".encode())

        _install(dict.fromkeys(wanted, receive))
        try:
            yield
        finally:
            _install(before)

    @property
    def asked(self) -> bool:
        return self._received is not None or _asked_elsewhere.is_set()

    def check(self) -> None:
        if self.asked:
            raise Preempted

    def leave(self) -> NoReturn:
        """As the signal would have."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)
