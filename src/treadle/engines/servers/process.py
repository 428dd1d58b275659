"""A server's processes: starting them on loopback with a key of their own, their log, and ending them."""

import asyncio
import collections
import contextlib
import errno
import json
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from treadle.accelerator.kinds import accelerator
from treadle.engines.servers.api import HttpClient, Launch, ServerApi
from treadle.engines.servers.installed import own_environment, python_of
from treadle.errors import InputError, RunError
from treadle.system.processes import Child

ATTEMPTS = 3  # Neither server can be handed a bound socket, so another process may take the port first.
TAIL_LINES = 25
_OWNED = {"host", "port", "api-key", "model", "dtype", "load-format", "trust-remote-code", "nnodes", "node-rank"}
_OWNED |= {f"{kind}-parallel-size" for kind in ("tensor", "data", "pipeline", "expert")}
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_GUESTS = [str(files(package) / "guest") for package in ("treadle.engines.servers", "treadle.accelerator")]


def check_args(name: str, kind: type[ServerApi], args: Mapping[str, Any]) -> None:
    for key in args:
        if _flag(key) in _OWNED | kind.owned:
            raise InputError(f"{name}.args.{key} is set by Treadle, from the config's own keys. Remove it.")


class ServerProcess:
    def __init__(self, kind: type[ServerApi], launch: Launch, gpus: str, log: Path, timeout: float) -> None:
        """Returns once the server answers or, of a part that follows another node, at once."""
        self._log = log
        for attempt in range(1, ATTEMPTS + 1):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            self.api = kind(HttpClient(f"http://127.0.0.1:{port}", secrets.token_hex(24), timeout), launch)
            if launch.follows:  # Its key guards nothing, and it may read that at any time.
                self._private = tempfile.TemporaryDirectory(prefix="treadle-")
                self._start(port, gpus, Path(self._private.name))
                return
            with tempfile.TemporaryDirectory(prefix="treadle-") as private:
                self._start(port, gpus, Path(private))
                try:
                    asyncio.run(wait_until_ready(self.api, timeout, self._child))
                    break
                except BaseException as error:
                    ending = self.close()
                    if not isinstance(error, RunError):
                        raise
                    if attempt == ATTEMPTS or launch.nodes or not _is_taken(port):
                        raise RunError(f"{error}\n{ending}") from None

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._child.status

    def close(self) -> str:
        """Ends the whole process tree. Returns the end of the log."""
        self._child.kill()
        self._reader.join(5)
        return "".join([f"The end of its log, {self._log}:\n", *self._tail]).rstrip()

    def _start(self, port: int, gpus: str, private: Path) -> None:
        api = self.api
        launch = api.launch
        python = python_of(launch.spec.section)
        flags = {"host": "127.0.0.1", "port": port, "dtype": launch.dtype, **api.flags(private)}
        flags |= {
            "load-format": "dummy" if launch.spec.synced else None,
            "trust-remote-code": launch.source.trust_remote_code,
        }
        flags = with_args(flags, launch.spec.section.args)
        environment = own_environment() | _QUIET | ({} if launch.nodes else _ON_LOOPBACK) | api.environment()
        environment["TREADLE_NODE"] = os.environ.get("GROUP_RANK", "0")
        environment |= {accelerator().visible: gpus or "-1", "PYTHONPATH": os.pathsep.join(_GUESTS)}
        environment |= {"PYTHONUNBUFFERED": "1", "PATH": f"{Path(python).parent}:{os.environ.get('PATH', '')}"}
        if not launch.cuda:
            environment |= {"OMP_NUM_THREADS": str(torch.get_num_threads()), "TORCHDYNAMO_DISABLE": "1"}
        reading, writing = os.pipe()
        self._child = Child([python, "-P", "-m", *api.module, *_words(flags)], environment=environment, output=writing)
        os.close(writing)
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._reader = threading.Thread(target=self._copy_log, args=(reading, api.http.key), daemon=True)
        self._reader.start()

    def _copy_log(self, descriptor: int, key: str) -> None:
        with os.fdopen(descriptor, errors="replace") as lines:
            for line in lines:
                line = line.replace(key, "[key]")
                self._tail.append(line[-1000:])
                with contextlib.suppress(OSError):  # A full disk must not stop the reading, or the server would block.
                    self._log.parent.mkdir(exist_ok=True)
                    with self._log.open("a") as file:
                        file.write(line)


async def wait_until_ready(api: ServerApi, seconds: float, child: Child | None = None) -> None:
    deadline = time.monotonic() + seconds
    name = api.launch.spec.section.engine
    while child is None or child.status is None:
        try:
            await api.load(timeout=min(seconds, 10))
            return
        except RunError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The {name} server was not ready within {seconds:g} seconds. {error}") from None
        await asyncio.sleep(0.25)
    raise RunError(f"The {name} server ended while it was starting, with exit status {child.status}.")


def _is_taken(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def with_args(flags: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """A user's value replaces ours, except that two mappings merge."""
    merged = dict(flags)
    for key, value in args.items():
        flag, path = _flag(key), key.split(".")[1:]
        ours = merged.get(flag)
        if isinstance(ours, dict) and isinstance(theirs := _nested(path, value), dict):
            merged[flag] = _merge(ours, theirs)
        else:
            merged[".".join([flag, *path])] = value
    return merged


def _nested(path: Sequence[str], value: Any) -> Any:
    """As vLLM reads `--flag.a.b VALUE`, where the value may be JSON."""
    if path:
        return {path[0]: _nested(path[1:], value)}
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _merge(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value) for key, value in theirs.items()}
    return theirs


def _flag(key: str) -> str:
    return key.partition(".")[0].lstrip("-").replace("_", "-")


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    for flag, value in flags.items():
        if value is not None and value is not False:
            yield f"--{flag}"
        if value is not None and not isinstance(value, bool):
            for item in value if isinstance(value, list) else [value]:
                yield json.dumps(item) if isinstance(item, dict) else str(item)
