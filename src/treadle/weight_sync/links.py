"""Sockets between the workers of a sync, on which they say what a bucket holds and when they are done with it.

A worker that dies or gives up closes its links, so the others learn of it at once, with no help from the driver.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from treadle.errors import summary
from treadle.system.sockets import Endpoint, Listener, allow_many_connections


class BrokenOff(Exception):
    """Another worker has left the sync."""


class Links:
    """One worker listens, and has a link to each of the others. Messages are lines of JSON."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._links: list[tuple[socket.socket, BinaryIO]] = []
        self._peers = 1
        self._admitting: threading.Thread | None = None

    def listen(self, host: str, peers: int) -> Endpoint:
        allow_many_connections()
        self._peers, listener = peers, Listener(host)
        self._admitting = threading.Thread(target=self._admit, args=(listener,), daemon=True)
        self._admitting.start()
        return listener.endpoint

    def reach(self, endpoint: Endpoint) -> None:
        self._add(endpoint.connect(self._timeout))

    def tell(self, message: Any = None) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._in_use():
            for link, _ in self._links:
                link.sendall(line)

    def hear(self) -> list[Any]:
        """The next message on each link."""
        with self._in_use():
            return [_message(reader.readline()) for _, reader in self._links]

    def close(self) -> None:
        links, self._links = self._links, []
        for link, reader in links:
            reader.close()
            link.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._admitting:
            self._admitting.join(self._timeout)
        if len(self._links) < self._peers:
            raise BrokenOff(f"Only {len(self._links)} of {self._peers} links are open.")
        try:
            yield
        except OSError as error:
            raise BrokenOff(summary(error)) from None

    def _admit(self, listener: Listener) -> None:
        with contextlib.closing(listener), contextlib.suppress(TimeoutError):
            while len(self._links) < self._peers:
                self._add(listener.accept(self._timeout))

    def _add(self, link: socket.socket) -> None:
        link.settimeout(self._timeout)
        self._links.append((link, link.makefile("rb")))


def _message(line: bytes) -> Any:
    if not line.endswith(b"\n"):
        raise BrokenOff("The other end has closed the link.")
    return json.loads(line)
