"""An environment of verifiers. Its pins clash with ours, so each worker runs `verifiers_guest` in another Python."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import openai

from treadle.errors import InputError
from treadle.records import Message, Played
from treadle.rollout.user_calls import numbers_in, scores_of


class VerifiersServer:
    def __init__(self, python: str, taskset: str, env: Mapping[str, Any] = {}) -> None:
        """`env` is the rest of what its own configs have under that name."""
        settings = {**env, "taskset": {**env.get("taskset", {}), "id": taskset}}
        ours, theirs = socket.socketpair()
        guest = Path(__file__).with_name("verifiers_guest.py")
        with theirs:
            command = [str(Path(python).expanduser()), "-P", str(guest), str(theirs.fileno())]
            try:  # It ends with the worker, whose supervisor kills all that it has started.
                self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
            except OSError as error:
                raise InputError(f"args.python is {python}, which cannot be run: {error.strerror}.") from None
        self._socket, self._lines = ours, ours.makefile("rb")
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._send({"env": settings})
        loaded = json.loads(self._lines.readline() or '{"error": "it ended at once. It needs Python 3.11+."}')
        if "error" in loaded:
            raise InputError(f"verifiers in {python} cannot load `{taskset}`: {loaded['error']}")
        threading.Thread(target=self._read, daemon=True).start()

    async def play(self, row: Mapping[str, Any], _: list[Message], client: openai.AsyncOpenAI) -> Played:
        if not str(row.get("task")).isdecimal():
            raise InputError(f"A row for verifiers needs a `task`, its number from 0, and not {row.get('task')!r:.40}.")
        number = next(self._numbers)
        future = self._waiting[number] = Future()
        future.set_running_or_notify_cancel()
        self._send({"id": number, "task": int(row["task"]), "url": str(client.base_url), "key": client.api_key})
        answer = await asyncio.wrap_future(future)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        scores = numbers_in(answer["parts"]) | scores_of(answer["reward"], "A reward of verifiers is")
        return Played(scores, metrics=numbers_in(answer["metrics"]))

    def _send(self, message: Mapping[str, Any]) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _read(self) -> None:
        """Without its guest a worker is lost, so that its episodes are played again like those of any other."""
        try:
            for answer in map(json.loads, self._lines):
                self._waiting.pop(answer["id"]).set_result(answer)
        finally:
            os._exit(1)
