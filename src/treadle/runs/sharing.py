"""Whether a worker's node sees the run's folder, and the URL of its checkpoints."""

import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.runs.folder import TOKEN
from treadle.runs.mirror import OWNER
from treadle.system.files import flush
from treadle.system.urls import Url


class SharedFolderCheck:
    """Until it is closed, a token in the folder lets a worker tell that its node sees the same one."""

    def __init__(self, folder: Path, url: Url | None = None, need: str | None = None) -> None:
        """With checkpoints at a `url`, the folder need not be shared, unless something else has a `need` of it."""
        self._path = folder / TOKEN
        self._url = url
        self._need = need
        self._token = secrets.token_hex(16).encode()
        self._path.write_bytes(self._token)
        flush(self._path)

    def seen(self, _: object = None) -> bool:
        return os.access(self._path, os.R_OK) and self._path.read_bytes() == self._token

    def before(self, trains: bool, make: Callable[..., Any], *args: Any) -> Any:
        """On a worker: look for the token, and only then call `make`."""
        node = os.environ.get("TREADLE_HOST") or socket.gethostname()
        if (self._need or not self._url) and not self.seen():
            remedy = f", since {self._need}" if self._need else ", or set checkpoint.to to a URL"
            raise InputError(
                f"The node {node} does not see the same output_dir, {self._path.parent}. "
                f"Use a folder that every node mounts at one path{remedy}."
            )
        if self._url and trains:
            try:
                (self._url / OWNER).read_bytes()
            except OSError as error:
                raise InputError(f"checkpoint.to: the node {node} cannot read {self._url}: {error.strerror}.") from None
        return make(*args)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
