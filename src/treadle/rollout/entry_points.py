"""The four ways to give Treadle an episode, each made into an agent. This runs in the workers."""

import asyncio
import contextlib
import inspect
import json
import math
import os
import ssl
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Real
from typing import Any

import aiohttp
import openai
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from treadle.errors import InputError, summary
from treadle.images import as_data_url
from treadle.records import Message, Played
from treadle.system.imports import find

Code = str | Callable[..., Any]
Agent = Callable[[Mapping[str, Any], list[Message], openai.AsyncOpenAI], Awaitable[Any]]
Scores = dict[str, float | None]
_MALFORMED = "That tool call could not be read. Write it again, in the format that you were given."


def load(entry_point: str, code: Any) -> tuple[Callable[..., Awaitable[Played]], None]:
    os.environ["PYDANTIC_ERRORS_INCLUDE_URL"] = "0"  # The model reads a tool's errors, and cannot follow a link.
    agent = _make_agent(entry_point, code)
    context = ssl.create_default_context()  # Making one for each episode would take 20 ms.

    async def play(row: Mapping[str, Any], messages: list[Message], url: str, key: str) -> Played:
        http = openai.DefaultAsyncHttpxClient(verify=context, trust_env=False)
        client = openai.AsyncOpenAI(base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http)
        async with client:
            result = await agent(row, messages, client)
        return result if isinstance(result, Played) else Played(_scores(result, "An agent returns"))

    return play, None


def _scores(result: Any, rule: str) -> Scores:
    """`agent` is the reward. A dict's other numbers are only reported."""
    parts = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = "reward" if "reward" in parts else "score"
    reward = parts.pop(key, "missing")
    if reward is not None and (not hasattr(reward, "__float__") or math.isinf(reward)):
        raise TypeError(f"{rule} a finite number, None or a dict with `reward`, not {result!r:.100}.")
    others = {str(name): float(it) for name, it in parts.items() if isinstance(it, Real) and math.isfinite(it)}
    return others | {"agent": None if reward is None or math.isnan(reward) else float(reward)}


def _make_agent(entry_point: str, code: Any) -> Agent:
    if entry_point == "tools":
        return _ToolLoop([_Tool(_found(tool)) for tool in code])
    if entry_point == "environment":
        kind = _found(code)
        if not (hasattr(kind, "reset") and hasattr(kind, "step")):
            raise InputError("it needs a class with the methods `reset` and `step`.")
        return partial(_play_environment, kind)
    if isinstance(code, str) and code.startswith(("http://", "https://")):
        return partial(_play_remotely, code)
    function = _found(code)
    try:
        inspect.signature(function).bind("row", "client")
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


async def _play_remotely(url: str, row: Mapping[str, Any], _: list[Message], client: openai.AsyncOpenAI) -> Any:
    body = {"row": row, "base_url": str(client.base_url).rstrip("/"), "api_key": client.api_key}
    no_limit = aiohttp.ClientTimeout()
    async with aiohttp.request("POST", url, json=body, timeout=no_limit, allow_redirects=False) as response:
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

    async def __call__(self, arguments: str, played: Played) -> str | list[dict[str, Any]]:
        try:
            result = await _call(self._checked, json.loads(arguments))
            if parts := _as_parts(result):
                return parts
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            if isinstance(error, ValidationError) and error.title.startswith("call["):
                played.wrong_calls += 1
            else:
                played.tool_errors += 1
                played.tracebacks.setdefault(self.name, traceback.format_exc())
            return f"{type(error).__name__}: {str(error).strip()[:1000]}"


class _ToolLoop:
    """The model calls tools until it answers. The config's rewards then grade that answer."""

    def __init__(self, tools: Sequence[_Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise InputError("two of them have the same name.")

    async def __call__(self, _: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI) -> Played:
        played = Played({"agent": None})
        schemas = [tool.schema for tool in self._tools.values()]
        while choice := await _next_choice(client, messages, tools=schemas):
            messages.append(choice.message.model_dump(exclude_none=True))
            if getattr(choice, "malformed_tool_call", False):
                messages.append({"role": "user", "content": _MALFORMED})
            elif not choice.message.tool_calls:
                break
            for call in choice.message.tool_calls or ():
                name = call.function.name
                if name in self._tools:
                    result = await self._tools[name](call.function.arguments, played)
                else:
                    played.wrong_calls += 1
                    result = f"There is no such tool. Use: {', '.join(self._tools)}."
                messages.append({"role": "tool", "tool_call_id": call.id, "name": name, "content": result})
        return played


async def _play_environment(
    kind: Callable[[], Any], row: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI
) -> Played:
    environment = await _call(kind)
    totals: Scores = {"agent": None}
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(environment, "close"):
            stack.push_async_callback(_call, environment.close)
        first = await _call(environment.reset, row)
        if first is not None:
            system = [message for message in messages[:1] if message["role"] == "system"]
            messages = [*([] if _are_messages(first) else system), *_said(first)]
        while choice := await _next_choice(client, messages):
            observation, reward, done, *_ = await _call(environment.step, choice.message.content)
            messages += [{"role": "assistant", "content": choice.message.content}, *_said(observation)]
            for name, score in _scores(reward, "The reward from an environment's `step` is").items():
                if score is not None:
                    totals[name] = (totals.get(name) or 0) + score
            if done:
                break
    return Played(totals)


def _said(observation: Any) -> list[Message]:
    if _are_messages(observation):
        return [it | {"content": parts} if (parts := _as_parts(it.get("content"))) else it for it in observation]
    return [{"role": "user", "content": _as_parts(observation) or str(observation)}]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(it, dict) and "role" in it for it in value)


def _as_parts(observation: Any) -> list[dict[str, Any]] | None:
    """A message's content, if it is an image, or a list of images and text. An image is Pillow's, or a file's bytes."""
    parts = [_as_part(it) for it in (observation if isinstance(observation, list | tuple) else [observation])]
    return parts if any(part.get("type") == "image_url" for part in parts) else None


def _as_part(value: Any) -> dict[str, Any]:
    if url := as_data_url(value.get("image") if isinstance(value, dict) else value):
        return {"type": "image_url", "image_url": {"url": url}}
    is_part = isinstance(value, dict) and value.get("type") in ("text", "image_url")
    return value if is_part else {"type": "text", "text": str(value)}
