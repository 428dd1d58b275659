"""The tools of an MCP server: one that a command starts, or one at a URL."""

import asyncio
import contextlib
import functools
import json
import os
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from treadle.errors import InputError, suggest, summary
from treadle.rollout.tools import Tool, ToolFailed

KEY = "TREADLE_MCP_KEY"
CONNECT_SECONDS = 120


class McpTools:
    def __init__(
        self,
        command: str | Sequence[str] = (),
        url: str | None = None,
        env: Mapping[str, Any] = {},
        only: Sequence[str] = (),
        per_episode: bool = False,
    ) -> None:
        if bool(command) == bool(url):
            raise InputError("mcp needs args.command or args.url, and not both.")
        if url and env:
            raise InputError("mcp's args.env has no effect on a server at a URL.")
        self._command = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        self._url, self._per_episode = url, per_episode
        self._env = {name: os.path.expandvars(str(value)) for name, value in env.items()}
        self._only = [only] if isinstance(only, str) else only
        self._shared: asyncio.Future[list[Tool]] | None = None
        self._holder: asyncio.Task[None] | None = None

    async def check(self) -> list[Tool]:
        try:
            async with asyncio.timeout(CONNECT_SECONDS), self._connect() as client:
                tools = await self._list(client)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            server = self._url or shlex.join(self._command)
            raise InputError(f"the MCP server `{server}` did not list its tools. {summary(cause)}") from None
        names = [tool.name for tool in tools]
        if not names:
            raise InputError("the MCP server has no tools.")
        for name in sorted(set(self._only) - set(names)):
            raise InputError(f"mcp's args.only names `{name}`, which the server lacks. {suggest(name, names)}")
        return self._chosen(tools)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        if self._per_episode:
            async with self._connect() as client:
                yield self._chosen(await self._list(client))
            return
        if self._shared is None or self._holder is None or self._holder.done():
            self._shared = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._shared))
        yield self._chosen(await asyncio.shield(self._shared))

    async def _hold(self, tools: asyncio.Future[list[Tool]]) -> None:
        """A connection has to be closed by the task that opened it, so a shared one has a task of its own."""
        try:
            async with self._connect() as client:
                tools.set_result(await self._list(client))
                await asyncio.Future()
        except Exception as error:
            if not tools.done():
                tools.set_exception(error)

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[mcp.Client]:
        async with contextlib.AsyncExitStack() as stack:
            server: Any
            if self._url:
                headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY, "").strip()) else {}
                http = httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False)
                server = streamable_http_client(self._url, http_client=await stack.enter_async_context(http))
            else:
                server = mcp.StdioServerParameters(command=self._command[0], args=self._command[1:], env=self._env)
            yield await stack.enter_async_context(mcp.Client(server))

    async def _list(self, client: mcp.Client) -> list[Tool]:
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        run = functools.partial(self._run, client, self._holder)
        return [Tool(it.name, it.description or "", it.input_schema, functools.partial(run, it.name)) for it in listed]

    def _chosen(self, tools: list[Tool]) -> list[Tool]:
        return [tool for tool in tools if not self._only or tool.name in self._only]

    async def _run(
        self, client: mcp.Client, holder: asyncio.Task[None] | None, name: str, arguments: dict[str, Any]
    ) -> Any:
        try:
            result = await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if holder and error.code == mcp.types.CONNECTION_CLOSED:  # The next episode connects again.
                holder.cancel()
                self._holder = None if self._holder is holder else self._holder
            raise
        parts = [_part(block) for block in result.content]
        text = "\n".join(part.get("text", "") for part in parts)
        if result.is_error:
            raise ToolFailed(text)
        if any(part["type"] == "image_url" for part in parts):
            return parts
        return text if parts else json.dumps(result.structured_content, ensure_ascii=False)


def _part(block: Any) -> dict[str, Any]:
    if block.type == "image":
        return {"type": "image_url", "image_url": {"url": f"data:{block.mime_type};base64,{block.data}"}}
    inner = getattr(block, "resource", block)
    text = getattr(inner, "text", None)
    return {"type": "text", "text": f"[{block.type}: {getattr(inner, 'uri', 'not shown')}]" if text is None else text}
