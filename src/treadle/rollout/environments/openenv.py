"""An environment that an OpenEnv server runs, with a WebSocket session for each episode.

OpenEnv's own client is not used, since its package holds `mcp` at a version that the `mcp` extra cannot use.
"""

import asyncio
import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import aiohttp

from treadle.errors import InputError, suggest, summary
from treadle.rollout.tools import Tool, ToolFailed
from treadle.rollout.user_calls import numbers_in

CONNECT_SECONDS = 30
RETRY_SECONDS = 0.2


class OpenEnvSession:
    def __init__(
        self, url: str, action: str | None = None, observation: str | None = None, tools: bool = False
    ) -> None:
        """`action` is the field that a reply fills, and `observation` the one that the model reads."""
        if not re.match(r"https?://", str(url)):
            raise InputError(f"args.url is {url}, but should be like http://127.0.0.1:8000.")
        if tools and action:
            raise InputError("args.action has no effect with args.tools, whose calls are the actions.")
        self._url, self._action, self._observation, self._has_tools = url.rstrip("/"), action, observation, tools
        self._stack = contextlib.AsyncExitStack()
        self._last: Mapping[str, Any] = {}

    async def check(self) -> None:
        timeout = aiohttp.ClientTimeout(CONNECT_SECONDS)
        try:
            async with aiohttp.request("GET", f"{self._url}/schema", timeout=timeout, raise_for_status=True) as answer:
                schemas = await answer.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise InputError(f"no OpenEnv server answers at {self._url}. {summary(error)}") from None
        for key, name in {"action": self._action, "observation": self._observation}.items():
            fields = schemas[key].get("properties", {})
            if name and name not in fields:
                raise InputError(f"args.{key} is `{name}`, which is no field of the server's. {suggest(name, fields)}")

    async def reset(self, row: Mapping[str, Any]) -> str | None:
        """A server that is full is asked again, for as long as `episode.seconds` allows."""
        http = await self._stack.enter_async_context(aiohttp.ClientSession())
        seed = {} if row.get("seed") is None else {"seed": int(row["seed"])}
        while True:
            self._socket = await self._stack.enter_async_context(http.ws_connect(f"{self._url}/ws", max_msg_size=0))
            result = await self._ask("reset", seed | (row.get("env_config") or {}), "CAPACITY_REACHED")
            if "observation" in result:
                return None if self._has_tools and not self._observation else self._read(result)[0]
            await self._socket.close()
            await asyncio.sleep(RETRY_SECONDS)

    async def tools(self) -> list[Tool]:
        listed = (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"] if self._has_tools else ()
        return [
            Tool(it["name"], it["description"], it["input_schema"], functools.partial(self._call, it["name"]))
            for it in listed
        ]

    async def step(self, reply: str) -> tuple[str, float | None, bool]:
        if self._has_tools:
            return "", None, True
        action = {self._action: reply} if self._action else _object_in(reply)
        if action is None:
            return "Answer with a JSON object.", 0, False
        result = await self._ask("step", action, "VALIDATION_ERROR")
        if "observation" in result:
            return self._read(result)
        problems = [f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in result.get("errors", ())]
        return "\n".join(["That is no valid action.", *problems]), 0, False

    def metrics(self) -> dict[str, float]:
        return numbers_in(self._last)

    async def close(self) -> None:
        await self._stack.aclose()

    async def _ask(self, kind: str, data: Mapping[str, Any], tolerated: str | None = None) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):  # A server that refuses us says why, and hangs up.
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._socket.receive()
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"The OpenEnv server at {self._url} closed the session.")
        answer = message.json()
        if answer["type"] == "error" and answer["data"].get("code") != tolerated:
            raise RuntimeError(f"The OpenEnv server failed on `{kind}`: {answer['data'].get('message')}")
        return answer["data"]

    async def _call(self, name: str, arguments: dict[str, Any]) -> tuple[Any, float | None, bool]:
        result = await self._ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        error, said = (result["observation"].get(key) for key in ("error", "result"))
        if error and not (result["reward"] or result["done"]):
            raise ToolFailed(error["message"])
        if isinstance(said, dict) and isinstance(said.get("content"), list):
            said = "\n".join(block.get("text", "") for block in said["content"])
        return error["message"] if error else said, result["reward"], bool(result["done"])

    def _read(self, result: Mapping[str, Any]) -> tuple[str, float | None, bool]:
        self._last = {key: it for key, it in result["observation"].items() if key != "metadata"}
        shown = self._last[self._observation] if self._observation else self._last
        text = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        return text, result["reward"], result["done"]


def _object_in(reply: str) -> dict[str, Any] | None:
    try:
        return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    except ValueError:
        return None
