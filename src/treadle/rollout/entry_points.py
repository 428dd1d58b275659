"""The four ways to give Treadle an episode, each made into an agent. This runs in the workers."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import aiohttp
import openai

from treadle.errors import InputError, suggest
from treadle.records import Message, Played
from treadle.rollout.clients import episode_client
from treadle.rollout.dialogue import Dialogue, play_environment
from treadle.rollout.tools import Tool, Toolbox
from treadle.rollout.user_calls import call, numbers_in, scores_of
from treadle.system.imports import find

Code = str | Callable[..., Any]
Agent = Callable[[Mapping[str, Any], list[Message], openai.AsyncOpenAI], Awaitable[Any]]

# A library that one of these lacks is in the extra of the same name.
ENVIRONMENTS = {
    "gymnasium": "treadle.rollout.environments.gymnasium:GymnasiumGame",
    "openenv": "treadle.rollout.environments.openenv:OpenEnvSession",
    "swift": "treadle.rollout.environments.swift:SwiftPlugins",
    "verifiers": "treadle.rollout.environments.verifiers:VerifiersServer",
}
TOOLS = {"mcp": "treadle.rollout.environments.mcp:McpTools", "python": "treadle.rollout.python_tool:python_tool"}


def load(
    entry_point: str, named: Sequence[tuple[Code, Mapping[str, Any]]], history: bool
) -> tuple[Callable[..., Awaitable[Played]], None]:
    """`named` has the agent, the environment or each tool, with its `args`."""
    os.environ["PYDANTIC_ERRORS_INCLUDE_URL"] = "0"  # The model reads a tool's errors, and cannot follow a link.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # The Agents SDK would upload each episode to OpenAI.
    if entry_point == "tools":
        agent = _with_tools(named)
    else:
        agent = _in_environment(*named[0], history) if entry_point == "environment" else _agent(named[0][0])

    async def play(row: Mapping[str, Any], messages: list[Message], url: str, key: str) -> Played:
        async with episode_client(url, key) as client:
            result = await agent(row, messages, client)
        return result if isinstance(result, Played) else _played(result)

    return play, None


def _played(result: Any) -> Played:
    given = result.get("turn_rewards") if isinstance(result, Mapping) else None
    if given is None:
        return Played(scores_of(result, "An agent returns"))
    rewards = list(numbers_in(dict(enumerate(given))).values()) if isinstance(given, list | tuple) else None
    if rewards is None or len(rewards) < len(given):
        raise TypeError(f"An agent's `turn_rewards` is a list of finite numbers, not {given!r:.100}.")
    whole = result if result.keys() & {"reward", "score"} else {**result, "reward": sum(rewards)}
    return Played(scores_of(whole, "An agent returns"), turn_rewards=rewards)


def _agent(code: Code) -> Agent:
    if isinstance(code, str) and code.startswith(("http://", "https://")):
        return partial(_play_remotely, code)
    function = _found(code, {})
    try:
        inspect.signature(function).bind("row", "client")
    except TypeError:
        raise InputError("it needs a function like `async def run(row, client)`.") from None
    if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)):
        return lambda row, _, client: call(function, row, _blocking(client))
    return lambda row, _, client: function(row, client)


def _in_environment(code: Code, args: Mapping[str, Any], history: bool) -> Agent:
    """A built-in one has a `check`, or else a `play` with a loop of its own, and then all episodes share one."""
    kind, built_in = _found(code, ENVIRONMENTS), isinstance(code, str) and code in ENVIRONMENTS
    if built_in and hasattr(kind, "play"):
        if not history:
            raise InputError(f"episode.history has no effect on `{code}`, which writes its own messages.")
        return _with_args(kind, args)().play
    if not (hasattr(kind, "reset") and hasattr(kind, "step")):
        raise InputError("it needs a class with the methods `reset` and `step`.")
    make = _with_args(kind, args)
    if built_in:
        asyncio.run(call(make().check))
    return partial(play_environment, make, history)


def _with_tools(named: Sequence[tuple[Code, Mapping[str, Any]]]) -> Agent:
    """A built-in is made from its `args`: a function, or a server whose `open` gives an episode its tools."""
    functions, servers = [], []
    for code, args in named:
        found = _found(code, TOOLS)
        if not (isinstance(code, str) and code in TOOLS):
            functions.append(Tool.of(found, args))
        elif callable(made := _with_args(found, args)()):
            functions.append(Tool.of(made))
        else:
            servers.append(made)
    Toolbox([*functions, *(tool for server in servers for tool in asyncio.run(server.check()))])

    async def play(_: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI) -> Played:
        async with contextlib.AsyncExitStack() as stack:
            served = [tool for server in servers for tool in await stack.enter_async_context(server.open())]
            return await Dialogue(messages, Toolbox([*functions, *served])).play(client)

    return play


def _with_args(kind: Any, args: Mapping[str, Any]) -> Callable[[], Any]:
    signature = inspect.signature(kind)
    if not any(it.kind == it.VAR_KEYWORD for it in signature.parameters.values()):
        for key in sorted(args.keys() - signature.parameters.keys()):
            advice = suggest(key, signature.parameters) if signature.parameters else "It takes none."
            raise InputError(f"its args name `{key}`, which is no parameter. {advice}")
    try:
        signature.bind(**args)
    except TypeError as error:
        raise InputError(f"its args do not fit: {error}.") from None
    return partial(kind, **args)


def _found(code: Code, built_in: Mapping[str, str]) -> Any:
    if not isinstance(code, str):
        return code
    if code in built_in:
        try:
            return find(built_in[code])
        except ModuleNotFoundError as error:
            raise InputError(f"{error.name} is not installed. Install Treadle with its `{code}` extra.") from None
    if ":" not in code:
        advice = f", and is no built-in. {suggest(code, built_in)}" if built_in else "."
        raise InputError(f"`{code}` is not like file.py:name or module:name{advice}")
    return find(code)


def _blocking(client: openai.AsyncOpenAI) -> openai.OpenAI:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=client.base_url, api_key=client.api_key, timeout=None, max_retries=0, http_client=http
    )


async def _play_remotely(url: str, row: Mapping[str, Any], _: list[Message], client: openai.AsyncOpenAI) -> Any:
    body = {"row": row, "base_url": str(client.base_url).rstrip("/"), "api_key": client.api_key}
    no_limit = aiohttp.ClientTimeout()
    async with aiohttp.request("POST", url, json=body, timeout=no_limit, allow_redirects=False) as response:
        if response.status != 200:
            raise RuntimeError(f"The agent answered {response.status}: {(await response.text())[:1000]}")
        return await response.json(content_type=None)
