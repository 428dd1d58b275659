"""The gateway's socket, and its life on the run's event loop."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Iterator

import uvicorn

from treadle.chat.session import Session
from treadle.devices.threads import Background
from treadle.gateway.app import EPISODE_KEY, Routes

CLOSE_SECONDS = 2


class Gateway:
    def __init__(self, routes: Routes, listener: socket.socket, url: str, background: Background) -> None:
        """Clients that connect before it is running wait in the socket's queue."""
        self.url = url
        self._routes = routes
        # Longer than any client keeps a connection idle, so that none is closed just as it is used again.
        options = uvicorn.Config(
            routes.app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=120, ws="none"
        )
        options.timeout_graceful_shutdown = CLOSE_SECONDS
        self._server = uvicorn.Server(options)
        self._serving = background.start(self._server.serve([listener.dup()]))

    @contextlib.contextmanager
    def episode(self, session: Session) -> Iterator[str]:
        """On the event loop. Gives a key that writes into this session, until the block ends."""
        self._routes.sessions[key := EPISODE_KEY + secrets.token_urlsafe(24)] = session
        try:
            yield key
        finally:
            self._routes.end(key)

    def close(self) -> None:
        self._server.should_exit = True
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            self._serving.result(2 * CLOSE_SECONDS)
