"""The four ways to give Treadle an episode, each made into an agent. This runs in the workers."""

import asyncio
import contextlib
import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import aiohttp
import openai
from pydantic import PydanticUserError, TypeAdapter

from treadle.errors import InputError, summary
from treadle.records import Message
from treadle.system.imports import find

Code = str | Callable[..., Any]
Agent = Callable[[Mapping[str, Any], list[Message], openai.AsyncOpenAI], Awaitable[Any]]
_MALFORMED = "That tool call could not be read. Write it again, in the format that you were given."


def make_agent(door: str, code: Any) -> Agent:
    if door == "tools":
        return _ToolLoop([_Tool(_found(tool)) for tool in code])
    if door == "environment":
        if not all(hasattr(kind := _found(code), method) for method in ("reset", "step")):
            raise InputError("it needs a class with the methods `reset` and `step`.")
        return _EnvironmentLoop(kind)
    if isinstance(code, str) and code.startswith(("http://", "https://")):
        return _Remote(code)
    try:
        inspect.signature(function := _found(code)).bind("row", "client")
    except TypeError:
        raise InputError("it needs a function like `async def run(row, client)`.") from None
    if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)):
        return lambda row, _, client: _call(function, row, _blocking(client))
    return lambda row, _, client: function(row, client)


def _blocking(client: openai.AsyncOpenAI) -> openai.OpenAI:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=client.base_url, api_key=client.api_key, timeout=None, max_retries=0, http_client=http
    )


def _found(code: Code) -> Any:
    if isinstance(code, str) and ":" not in code:
        raise InputError(f"`{code}` is not like file.py:name or module:name.")
    return find(code) if isinstance(code, str) else code


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread of its own, so that it holds up no other episode."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(summary(error)))

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


async def _next_choice(client: openai.AsyncOpenAI, messages: list[Any], **options: Any) -> Any:
    """None once the episode has reached a limit."""
    try:
        return (await client.chat.completions.create(model="policy", messages=messages, **options)).choices[0]
    except openai.BadRequestError as error:
        spoke = any(message["role"] == "assistant" for message in messages)
        if error.code == "episode_limit" or (error.code == "context_length_exceeded" and spoke):
            return None
        raise


@dataclass(frozen=True)
class _Remote:
    url: str

    async def __call__(self, row: Mapping[str, Any], _: list[Message], client: openai.AsyncOpenAI) -> Any:
        body = {"row": row, "base_url": str(client.base_url).rstrip("/"), "api_key": client.api_key}
        async with aiohttp.request(
            "POST", self.url, json=body, timeout=aiohttp.ClientTimeout(), allow_redirects=False
        ) as response:
            if response.status != 200:
                raise RuntimeError(f"The agent answered {response.status}: {(await response.text())[:1000]}")
            return await response.json(content_type=None)


class _Tool:
    def __init__(self, function: Any) -> None:
        self.name = getattr(function, "__name__", "")
        try:
            parameters = TypeAdapter(function).json_schema()
        except PydanticUserError as error:
            raise InputError(f"the type hints of `{self.name}` have no JSON schema: {summary(error)}") from None
        if not self.name.isidentifier() or parameters.get("type") != "object":
            raise InputError(f"`{self.name}` must be a named function whose parameters can be given by name.")
        self._checked = TypeAdapter(function).validate_python
        for described in parameters["properties"].values():
            described.pop("title", None)
        own = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schema = {"type": "function", "function": own}

    async def __call__(self, arguments: str) -> str:
        try:
            result = await _call(self._checked, json.loads(arguments))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            return f"{type(error).__name__}: {str(error).partition('For further information')[0].strip()[:1000]}"


class _ToolLoop:
    """The model calls tools until it answers. The config's rewards then grade that answer."""

    def __init__(self, tools: Sequence[_Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise InputError("two of them have the same name.")

    async def __call__(self, _: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI) -> None:
        schemas = [tool.schema for tool in self._tools.values()]
        while choice := await _next_choice(client, messages, tools=schemas):
            messages.append(choice.message.model_dump(exclude_none=True))
            if getattr(choice, "malformed_tool_call", False):
                messages.append({"role": "user", "content": _MALFORMED})
            elif not choice.message.tool_calls:
                return
            for call in choice.message.tool_calls or ():
                tool, unknown = (
                    self._tools.get(call.function.name),
                    f"There is no such tool. Use: {', '.join(self._tools)}.",
                )
                result = await tool(call.function.arguments) if tool else unknown
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result}
                )


@dataclass(frozen=True)
class _EnvironmentLoop:
    kind: Callable[[], Any]

    async def __call__(
        self, row: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI
    ) -> float | None:
        environment, rewards, done = await _call(self.kind), [], False
        async with contextlib.AsyncExitStack() as stack:
            if hasattr(environment, "close"):
                stack.push_async_callback(_call, environment.close)
            first = await _call(environment.reset, row)
            if first is not None:
                system = [message for message in messages[:1] if message["role"] == "system"]
                messages = first[:] if isinstance(first, list) else [*system, *_said(first)]
            while not done and (choice := await _next_choice(client, messages)):
                observation, reward, done, *_ = await _call(environment.step, choice.message.content)
                messages += [{"role": "assistant", "content": choice.message.content}, *_said(observation)]
                rewards += [] if reward is None else [reward]
        return sum(rewards) if rewards else None


def _said(observation: Any) -> list[Message]:
    return observation if isinstance(observation, list) else [{"role": "user", "content": str(observation)}]
