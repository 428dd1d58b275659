"""TCP connections between Treadle's own processes, on which each side first shows that it knows a key."""

import contextlib
import hmac
import resource
import secrets
import socket
import time
from dataclasses import dataclass

_HALF = 32  # The side that connects sends the first half of the key, and the other answers with the second.
_STRANGER_SECONDS = 10
# A peer whose machine has gone says nothing. With these, the connection breaks after two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    key: str

    def connect(self, seconds: float) -> socket.socket:
        """Raises `OSError` unless its `Listener` accepts in time."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection((self.host, self.port), seconds))
            connection.sendall(self.key[:_HALF].encode())
            _expect(connection, self.key[_HALF:])
            stack.pop_all()
        return _tuned(connection)


class Listener:
    def __init__(self, host: str) -> None:
        """On a free port of that address alone."""
        self._socket = listen(host)
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secrets.token_hex(_HALF))

    def accept(self, seconds: float) -> socket.socket:
        """The next connection that has the key. Others are dropped."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._socket.settimeout(left)
            connection, _ = self._socket.accept()
            try:
                connection.settimeout(min(left, _STRANGER_SECONDS))
                _expect(connection, self.endpoint.key[:_HALF])
                connection.sendall(self.endpoint.key[_HALF:].encode())
                return _tuned(connection)
            except OSError:
                connection.close()
        raise TimeoutError("timed out")

    def close(self) -> None:
        self._socket.close()


def listen(host: str, port: int = 0, backlog: int | None = None) -> socket.socket:
    """On that address alone, of IPv4 or IPv6. Port 0 is any that is free."""
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=backlog
    )


def host_and_port(host: str, port: int) -> str:
    """As a URL writes them."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is too low for a connection to each of several hundred workers."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _expect(connection: socket.socket, text: str) -> None:
    received = b""
    while len(received) < len(text) and (more := connection.recv(len(text) - len(received))):
        received += more
    if not hmac.compare_digest(received, text.encode()):
        raise ConnectionError("the other side does not have the key")


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
