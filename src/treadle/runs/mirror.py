"""With `checkpoint.to`, the copy at that URL of all that a new machine needs of the run's folder.

Object stores have no locks. So the command that started last names itself in `.owner`, and any other then stops.
"""

import logging
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.errors import Superseded
from treadle.system.files import replace_text
from treadle.system.urls import Url, copy_file, file_sizes

log = logging.getLogger(__name__)

OWNER = ".owner"
_LONGEST_PAUSE = 4


class Mirror:
    def __init__(self, folder: Path, url: Url, logs: Sequence[str], folders: Sequence[str]) -> None:
        """`logs` only grow, except at a resume. The files in `folders` are named by their content."""
        self.url = url
        self._folder = folder
        self._logs = logs
        self._folders = folders
        self._token = f"{socket.gethostname()} {secrets.token_hex(8)}".encode()
        self._sent: dict[str, tuple[int, int]] = {}  # The size and time that each file had.

    def claim(self) -> None:
        (self.url / OWNER).write_bytes(self._token)

    def reach(self, seconds: float, given_up: Callable[[], bool] = lambda: False) -> None:
        deadline, pause = time.monotonic() + seconds, 0.25
        while True:
            try:
                return self._check_owner()
            except OSError as error:
                if time.monotonic() + pause > deadline or given_up():
                    raise
                if pause == 1:
                    log.warning(f"Waiting for {self.url}, which does not answer: {error.strerror}.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def send(self) -> None:
        self._check_owner()
        for name in self._folders:
            there = file_sizes(self.url / name)
            for file, size in file_sizes(self._folder / name).items():
                if there.get(file) != size and not file.startswith("."):
                    copy_file(self._folder / name / file, self.url / name / file)
        present = self.url.entries()
        for name in (*self._logs, "run.json"):
            if (path := self._folder / name).exists():
                state = (status := path.stat()).st_size, status.st_mtime_ns
                if self._sent.get(name) != state:
                    copy_file(path, self.url / name)
                    self._sent[name] = state
            elif name in present:  # Of an earlier start that never saved.
                (self.url / name).remove()

    def fetch_folder(self, name: str) -> None:
        """Each entry appears whole."""
        for entry, size in (self.url / name).entries().items():
            if not (path := self._folder / name / entry).exists() and size is not None:
                copy_file(self.url / name / entry, path)
            elif not path.exists():
                path.parent.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as scratch:
                    for file in file_sizes(self.url / name / entry):
                        copy_file(self.url / name / entry / file, Path(scratch, entry, file))
                    Path(scratch, entry).mkdir(exist_ok=True)
                    Path(scratch, entry).rename(path)

    def fetch_logs(self) -> None:
        """One that this machine has carried further stays. Otherwise another has run since, and its lines count."""
        present = self.url.entries()
        for name in filter(present.__contains__, self._logs):
            ours, theirs = self._folder / name, self._folder / f".{name}.fetched"
            copy_file(self.url / name, theirs)
            if not ours.exists():
                theirs.replace(ours)
            elif _starts_with(ours, theirs):
                theirs.unlink()
            elif name == "events.jsonl":  # A resume never drops one.
                lines = dict.fromkeys(line for it in (theirs, ours) for line in it.read_text().split("\n")[:-1])
                replace_text(ours, "".join(f"{line}\n" for line in lines))
                theirs.unlink()
            else:
                theirs.replace(ours)

    def _check_owner(self) -> None:
        owner = (self.url / OWNER).read_bytes()
        if owner != self._token:
            host = owner.decode(errors="replace").rpartition(" ")[0]
            raise Superseded(f"A command on {host} has taken over the run at {self.url}, so this one stops.")


def _starts_with(file: Path, start: Path) -> bool:
    with file.open("rb") as longer, start.open("rb") as shorter:
        return all(longer.read(len(block)) == block for block in iter(lambda: shorter.read(1 << 20), b""))
