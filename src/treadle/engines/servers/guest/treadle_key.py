"""Middleware for vLLM, whose own `--api-key` leaves the control routes open."""

import hmac
import os
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['TREADLE_ENGINE_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
