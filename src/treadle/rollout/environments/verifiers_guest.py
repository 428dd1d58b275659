"""Plays verifiers' episodes. It is a program for that library's own Python, and imports nothing of Treadle's.

It reads one line of JSON from a socket for each episode, and writes one back. The first of each is about loading.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

SUPPORTED = "0.4."
NOWHERE = "refused://set-its-base-url"  # In place of the hosted models that a judge calls by default.


class Refused(Exception):
    pass


def local_config(given: dict[str, Any]) -> Any:
    """Its defaults are a hosted sandbox, with a shell. Ours are this machine, with only the task's own tools."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import default_harness_id, load_harness, resolve_env_config

    config = resolve_env_config(json.loads(json.dumps(given)))
    for name, agent in agent_config_fields(config).items():
        own = given[name] = dict(given.get(name) or {})
        if "runtime" in own:
            continue
        own["runtime"] = {"type": "subprocess"}
        if agent.harness is None and default_harness_id(config.taskset.id) == "bash":
            own["harness"] = {"id": "null"}
        elif load_harness(config.agent_harnesses()[name]).EXECUTES_CODE:
            raise Refused(f"its harness runs the model's code. Say where, in args.env.{name}.runtime.type.")
    config = resolve_env_config(json.loads(json.dumps(given)))
    for key in hosted(config, given, "args.env"):
        raise Refused(f"{key} is not set, and its default is a hosted service. Set it.")
    return config


def hosted(section: Any, given: Any, key: str) -> Iterator[str]:
    from pydantic import BaseModel

    own = given if isinstance(given, dict) else dict(enumerate(given)) if isinstance(given, list) else {}
    if isinstance(section, BaseModel | list):
        for name, value in enumerate(section) if isinstance(section, list) else section:
            is_cloud = name == "type" and value in ("prime", "modal", "e2b") and key.endswith("runtime")
            if name not in own and (is_cloud or (name == "base_url" and (value == NOWHERE or "pinference" in value))):
                yield f"{key}.{name}"
            yield from hosted(value, own.get(name), f"{key}.{name}")


def without_downloads() -> None:
    """It would fetch uv, and with that the libraries of its chat program, all of which this Python has."""
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    script = Path(SubprocessRuntime.scripts_dir, f"{hashlib.sha256(CHAT_PROGRAM_SOURCE.encode()).hexdigest()}.py")
    script.parent.mkdir(parents=True, exist_ok=True)
    (partial := script.with_suffix(f".{os.getpid()}")).write_text(CHAT_PROGRAM_SOURCE)
    partial.replace(script)
    SubprocessRuntime._interpreters[str(script)] = sys.executable


class TasksetPlayer:
    def __init__(self, given: dict[str, Any]) -> None:
        if not (found := version("verifiers")).startswith(SUPPORTED):
            raise Refused(f"it has verifiers {found}, but Treadle supports {SUPPORTED}x.")
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.loaders import load_environment

        config = local_config(given)
        policies = [name for name, agent in agent_config_fields(config).items() if agent.client is None]
        if len(policies) != 1:
            raise Refused(f"{len(policies)} of its agents have no `client`, but the model in training plays just one.")
        without_downloads()
        self.environment = load_environment(config)
        self._policy = policies[0]
        self._unread = iter(self.environment.taskset)
        self._tasks: list[Any] = []

    def _task(self, number: int) -> Any:
        while len(self._tasks) <= number:
            if (task := next(self._unread, None)) is None:
                raise Refused(f"This row's task is {number}, but the taskset has only {len(self._tasks)}.")
            self._tasks.append(task)
        return self._tasks[number]

    async def play(self, task: int, url: str, key: str) -> dict[str, Any]:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        variable = f"TREADLE_API_KEY_{secrets.token_hex(8)}"  # It takes a key only from the environment.
        os.environ[variable] = key
        try:
            context = ModelContext("policy", EvalClientConfig(base_url=url, api_key_var=variable))
            episode = await self.environment.run_episode(self._task(task), context)
        finally:
            del os.environ[variable]
        traces = episode.by_agent.get(self._policy, [])
        if not (traces and self.environment.complete(episode)):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise Refused("\n".join(f"{error.type}: {error.message}" for error in errors) or "The model never played.")
        parts = {name: it.value for name, it in traces[-1].rewards.items() if it is not None}
        reward = sum(trace.reward for trace in traces) / len(traces)
        return {"reward": reward, "parts": parts, "metrics": traces[-1].metrics}


async def serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)

    @contextlib.contextmanager
    def answering(number: int) -> Iterator[dict[str, Any]]:
        answer: dict[str, Any] = {"id": number}
        try:
            yield answer
        except Exception as error:
            brief = isinstance(error, Refused) or not number
            answer["error"] = str(error) if brief else traceback.format_exc()
        writer.write(json.dumps(answer).encode() + b"\n")

    async def play(asked: dict[str, Any]) -> None:
        with answering(asked.pop("id")) as answer:
            answer |= await player.play(**asked)

    async with contextlib.AsyncExitStack() as stack:
        with answering(0):
            player = TasksetPlayer(json.loads(await reader.readline())["env"])
            await stack.enter_async_context(player.environment.serving())
        async with asyncio.TaskGroup() as tasks:
            async for line in reader:
                tasks.create_task(play(json.loads(line)))


if __name__ == "__main__":
    os.environ.setdefault("PRIME_INFERENCE_URL", NOWHERE)
    sys.path.append(str(Path.cwd()))  # For a taskset that is not installed.
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1]))))
