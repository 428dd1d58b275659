"""How an episode reaches the gateway: by the client that it is given, or by any that reads the environment."""

import functools
import os
import ssl
from contextvars import ContextVar
from typing import Any

import openai

from treadle.compat.environ import add_variables
from treadle.protocols import EPISODES_ONLY


def episode_client(url: str, key: str) -> openai.AsyncOpenAI:
    """Call it in the episode's own task."""
    root = url.removesuffix("/v1") + EPISODES_ONLY
    variables: dict[str, str] = {}
    for vendor, base_url in (("OPENAI", f"{root}/v1"), ("ANTHROPIC", root)):
        # Whoever has set one means it for another model, such as a judge.
        if not any(f"{vendor}_{name}" in os.environ for name in ("BASE_URL", "API_KEY", "AUTH_TOKEN", "PROFILE")):
            variables |= {f"{vendor}_BASE_URL": base_url, f"{vendor}_API_KEY": key}
    add_variables(variables)
    http = _EpisodeHttp(verify=_tls(), trust_env=False)
    _CURRENT.set((http, key))
    return openai.AsyncOpenAI(base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http)


class _EpisodeHttp(openai.DefaultAsyncHttpxClient):
    """The Agents SDK keeps one default client for the process, so its calls may come through another episode's."""

    async def send(self, request: Any, **options: Any) -> Any:
        http, current = self, _CURRENT.get(None)
        if current and request.headers.get("user-agent", "").startswith("Agents/"):
            http, key = current
            request.headers["authorization"] = f"Bearer {key}"
        return await super(_EpisodeHttp, http).send(request, **options)


_CURRENT: ContextVar[tuple[_EpisodeHttp, str]] = ContextVar("episode")
_tls = functools.cache(ssl.create_default_context)  # Making one for each episode would take 20 ms.
