"""Sockets between the workers of a sync, on which they say what a bucket holds and when they are done with it.

A worker that dies or gives up closes its links, so the others learn of it at once, with no help from the driver.
"""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from treadle.errors import summary

_KEY_SECONDS = 5  # For a new connection to show that it is one of ours.


class BrokenOff(Exception):
    """Another worker has left the sync."""


class LinkTicket(NamedTuple):
    host: str
    port: int
    key: bytes


class Links:
    """One worker listens, and has a link to each of the others. Messages are lines of JSON."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._links: list[tuple[socket.socket, BinaryIO]] = []
        self._peers = 1
        self._admitting: threading.Thread | None = None

    def listen(self, host: str, peers: int) -> LinkTicket:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        ticket = LinkTicket(host, listener.getsockname()[1], secrets.token_bytes(16))
        self._peers = peers
        self._admitting = threading.Thread(target=self._admit, args=(listener, ticket.key), daemon=True)
        self._admitting.start()
        return ticket

    def reach(self, ticket: LinkTicket) -> None:
        link = socket.create_connection(ticket[:2], self._timeout)
        link.sendall(ticket.key)
        self._add(link)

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

    def _admit(self, listener: socket.socket, key: bytes) -> None:
        with listener, contextlib.suppress(TimeoutError):
            listener.settimeout(self._timeout)
            while len(self._links) < self._peers:
                link = listener.accept()[0]
                if _shows(link, key):
                    self._add(link)
                else:
                    link.close()

    def _add(self, link: socket.socket) -> None:
        link.settimeout(self._timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links.append((link, link.makefile("rb")))


def _shows(link: socket.socket, key: bytes) -> bool:
    link.settimeout(_KEY_SECONDS)
    try:
        return secrets.compare_digest(link.recv(len(key)), key)
    except OSError:
        return False


def _message(line: bytes) -> Any:
    if not line.endswith(b"\n"):
        raise BrokenOff("The other end has closed the link.")
    return json.loads(line)
