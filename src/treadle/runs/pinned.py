"""A run's `pinned/`: its own copy of each input that would not last, such as rows in memory or another run's model.

Each is a folder that is named by its content, so it is known wherever the run is moved or branched to.
"""

import functools
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.errors import InputError
from treadle.system.files import flush

PINNED = "pinned"
NAME = r"(?:model|adapter|rows)-[0-9a-f]{16}"
_INSIDE = re.compile(rf"(?P<run>.*/)?{PINNED}/(?P<name>{NAME})(?P<rest>/.*)?", re.DOTALL)


class PinnedInputs:
    def __init__(self, run: Path, others: Sequence[Path] = (), lasting: bool = True) -> None:
        """What it lacks is looked for in the `others`, which are runs. Unless it is `lasting`, nothing is copied."""
        self.lasting = lasting
        self.used: set[str] = set()
        self._run = run
        self._folder = run / PINNED
        self._others = others
        self._added: set[str] = set()

    def add(self, kind: str, write: Callable[[Path], object]) -> Path:
        """`write` fills an empty folder."""
        try:
            self._folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._folder) as scratch:
                (draft := Path(scratch) / kind).mkdir()
                write(draft)
                path = self._folder / f"{kind}-{_digest(draft)}"
                if not path.exists():
                    flush(*draft.rglob("*"), draft)
                    flush(draft.rename(path).parent)
                    self._added.add(path.name)
        except OSError as error:
            raise InputError(f"The {kind} cannot be stored in {self._folder}: {error}.") from None
        self.used.add(path.name)
        return path

    def copy(self, kind: str, folder: Path) -> Path:
        if not self.lasting:
            return folder
        return self.add(kind, functools.partial(shutil.copytree, folder, dirs_exist_ok=True))

    def find(self, name: str, *runs: Path) -> Path | None:
        if (self._folder / name).is_dir():
            self.used.add(name)
            return self._folder / name
        for folder in (run / PINNED / name for run in (*runs, *self._others)):
            if folder.is_dir():
                return self.copy(name.partition("-")[0], folder)
        return None

    def adopt(self, text: str) -> str:
        """A path into any run's `pinned/` becomes one into this run's. Other text stays as it is."""
        inside = _INSIDE.fullmatch(text)
        found = inside and self.find(inside["name"], Path(inside["run"] or ".").expanduser())
        return f"{found}{inside['rest'] or ''}" if inside and found else text

    def set_aside(self, run: Path) -> None:
        """Give that folder what was here before, and keep only what is in use."""
        for path in self._folder.glob("*-*"):
            if path.name in self.used - self._added:
                shutil.copytree(path, run / PINNED / path.name)
            elif path.name not in self._added:
                (run / PINNED).mkdir(exist_ok=True)
                shutil.move(path, run / PINNED)

    def close(self) -> None:
        """Remove what was added for a run that then never began, and the drafts that a crash has left."""
        records = b"".join(it.read_bytes() for name in ("run.json", "config.yaml") for it in self._run.glob(name))
        unused = [self._folder / name for name in self._added if name.encode() not in records]
        for path in (*unused, *self._folder.glob(".draft-*")):
            shutil.rmtree(path, ignore_errors=True)
        if self._folder.is_dir() and not any(self._folder.iterdir()):
            self._folder.rmdir()


def is_pinned(text: str) -> bool:
    return bool(_INSIDE.fullmatch(text))


def without_run(text: str) -> str:
    """Of a path into `pinned/`, the part that is the same in every run."""
    inside = _INSIDE.fullmatch(text)
    return text.removeprefix(inside["run"] or "") if inside else text


def relocated(text: str, run: Path) -> str:
    """Where that run has it, if this is a path into a `pinned/`."""
    own = run / without_run(text)
    return str(own.resolve()) if is_pinned(text) and own.exists() else text


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            whole.update(path.relative_to(folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]
