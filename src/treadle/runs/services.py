"""`services.json`: what a run serves, for `treadle status`. It counts only while the process that wrote it lives."""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from treadle.protocols import Replicas
from treadle.records import Service

NAME = "services.json"
POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 5  # The file is written at least this often, so that another node can tell that the run is alive.


class ServiceRegistry:
    def __init__(self, engine: Replicas | None, model: str, folder: Path | None) -> None:
        self.services: Sequence[Service] = ()
        self.gateway: str | None = None
        self._engine = engine
        self._model = model
        self._path = folder and folder / NAME

    async def watch(self) -> None:
        written, last = None, 0.0
        try:
            while True:
                listed = await self._engine.services() if self._engine else []
                self.services = [replace(service, model=self._model) for service in listed]
                if (self.services, self.gateway) != written or time.time() - last > HEARTBEAT_SECONDS:
                    written, last = (self.services, self.gateway), time.time()
                    self._write()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            if self._path:
                self._path.unlink(missing_ok=True)

    def _write(self) -> None:
        if self._path:
            writer = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
            text = json.dumps({**writer, "gateway": self.gateway, "services": list(map(asdict, self.services))})
            with contextlib.suppress(OSError):  # A full disk.
                draft = self._path.with_name(f".{NAME}.draft")
                draft.write_text(text)
                draft.replace(self._path)


def read_services(folder: Path) -> dict[str, Any]:
    """`running`, `gateway` and `services`."""
    try:
        written = json.loads((folder / NAME).read_bytes())
    except (OSError, ValueError):
        return {"running": False, "gateway": None, "services": []}
    if _is_alive(written):
        return {"running": True, "gateway": written["gateway"], "services": written["services"]}
    return {
        "running": False,
        "gateway": None,
        "services": [it | {"state": "down", "load": 0} for it in written["services"]],
    }


def _is_alive(written: dict[str, Any]) -> bool:
    if time.time() - written["time"] > 4 * HEARTBEAT_SECONDS:
        return False
    try:
        return (
            written["host"] != socket.gethostname() or psutil.Process(written["pid"]).status() != psutil.STATUS_ZOMBIE
        )
    except psutil.Error:
        return False
