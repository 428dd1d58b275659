"""HTTP to one server."""

import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from treadle.errors import RunError, summary


class Unreachable(RunError):
    """The server is gone, or gives no answer."""


@dataclass(frozen=True)
class Link:
    url: str
    key: str = field(repr=False)
    timeout: float

    async def get(self, route: str, timeout: float | None = None) -> Any:
        return await self._call("GET", route, None, timeout)

    async def post(self, route: str, body: Any = None) -> Any:
        return await self._call("POST", route, body or {}, None)

    async def _call(self, method: str, route: str, body: Any, timeout: float | None) -> Any:
        """On a connection of its own, so that none is reused just as the server closes it. No proxy is used."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limit = aiohttp.ClientTimeout(total=timeout or self.timeout)
        try:
            async with aiohttp.request(
                method, self.url + route, json=body, headers=headers, timeout=limit, allow_redirects=False
            ) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise Unreachable(f"{self.url} did not answer {route} within {limit.total:g} seconds.") from None
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self.url} did not answer {route}: {summary(error)}") from None
        reply = json.loads(text) if response.content_type == "application/json" and text else text
        if response.status != 200 or (isinstance(reply, dict) and reply.get("success") is False):
            kind = Unreachable if response.status >= 500 else RunError
            raise kind(f"{self.url} answered {route} with {response.status}: {text[:1000]}")
        return reply
