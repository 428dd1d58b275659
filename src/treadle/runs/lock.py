"""One run to a folder, and proof that another node sees the same folder."""

import fcntl
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError

NAME = ".lock"


@dataclass(frozen=True)
class Proof:
    path: Path
    token: bytes

    def before(self, make: Callable[..., Any], *args: Any) -> Any:
        """On a worker: see the folder, and only then call `make`."""
        try:
            same = self.path.read_bytes() == self.token
        except OSError:
            same = False
        if not same:
            node = os.environ.get("TREADLE_HOST") or socket.gethostname()
            raise InputError(
                f"The node {node} does not see the same output_dir, {self.path.parent}. "
                "Use a folder that every node mounts at one path."
            )
        return make(*args)


class Lock:
    def __init__(self, folder: Path) -> None:
        """Raises `BlockingIOError` if another process holds it. It is let go when this one ends, however it ends."""
        self._path = folder / NAME
        while True:
            self._file = self._path.open("a+b", buffering=0)  # NFS locks only what is open for writing.
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise
            except OSError:
                return  # Some file systems have no locks.
            if self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
                return
            self._file.close()  # Its last holder removed it just as we opened it.

    def proof(self) -> Proof:
        self._file.truncate(0)
        self._file.write(token := secrets.token_hex(16).encode())
        os.fsync(self._file.fileno())
        return Proof(self._path, token)

    def close(self) -> None:
        with self._file:
            self._path.unlink(missing_ok=True)
