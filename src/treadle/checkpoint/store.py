"""A run's `checkpoints/`. A folder there is whole from the moment that it has its name, until it loses it.

Each has a manifest, `checkpoint.json`: what the run was, where it stood, and a checksum of every other file.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import logging
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from treadle.errors import InputError
from treadle.records import Position, Progress
from treadle.system.files import flush
from treadle.system.urls import Location, file_sizes, read_range

log = logging.getLogger(__name__)

FORMAT = 2  # It adds a folder for each other role that trains, and score heads.
NAME = "checkpoint.json"
INDEX = "tensors.json"
PLUGIN = "storage"  # The folder that `checkpoint.storage` writes in.
_THREADS = 8  # For files that are far away.


class Corrupt(Exception):
    """A checkpoint is not as it was written. The message says which file, and how."""


@dataclass(frozen=True)
class Checkpoint:
    path: Location
    progress: Progress
    run: Mapping[str, Any]  # `config`, a fingerprint of the `data`, and the trainer's `backend`.
    files: tuple[str, ...]

    @property
    def step(self) -> int:
        return self.progress.step

    def description(self) -> dict[str, bytes]:
        """The files of the Hugging Face folder, other than its weights."""
        names = [name for name in self.files if name.startswith("model/")]
        return {name.removeprefix("model/"): (self.path / name).read_bytes() for name in names}


def seal(folder: Location, progress: Progress, run: Mapping[str, Any]) -> None:
    """Write the manifest of what the folder holds, and make all of it durable."""
    sizes = file_sizes(folder)
    if missing := _chunk_files(folder, sizes) - sizes.keys():
        raise FileNotFoundError(errno.ENOENT, f"{min(missing)} was written, but is not in {folder}")
    with ThreadPoolExecutor(_THREADS) as threads:
        measured = dict(
            zip(sizes, threads.map(functools.partial(_measure, folder), sizes, sizes.values()), strict=True)
        )
    manifest = {
        "format": FORMAT,
        "step": progress.step,
        "position": {"cursor": progress.position.cursor, "pending": list(progress.position.pending)},
        **({"state": progress.state} if progress.state else {}),
        "run": run,
        "files": measured,
    }
    (folder / NAME).write_bytes(json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1).encode() + b"\n")
    if isinstance(folder, Path):
        flush(*folder.rglob("*"), folder)


def _chunk_files(folder: Location, names: Iterable[str]) -> set[str]:
    """Those that the indexes name."""
    indexes = {name: json.loads((folder / name).read_bytes()) for name in names if PurePosixPath(name).name == INDEX}
    return {
        name.removesuffix(INDEX) + chunk["file"]
        for name, index in indexes.items()
        for tensor in index.values()
        for chunk in tensor.get("chunks", ())
    }


def open_checkpoint(path: Location) -> Checkpoint:
    """Checks all but the tensors' bytes, which are checked as they are read."""
    try:
        sizes = file_sizes(path)
        if NAME not in sizes:
            raise Corrupt(f"{NAME} is missing")
        manifest = json.loads((path / NAME).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{path} has checkpoint format {manifest['format']}, and this Treadle reads formats up to {FORMAT}. "
                "Upgrade Treadle."
            )
        if manifest.pop("sha256") != _digest(manifest):
            raise Corrupt(f"{NAME} does not match its own checksum")
        files = manifest["files"]
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda name: _verify(path, name, sizes.get(name), files[name]), files))
        position = Position(manifest["position"]["cursor"], tuple(manifest["position"]["pending"]))
        progress = Progress(manifest["step"], position, manifest.get("state", {}))
        return Checkpoint(path, progress, manifest["run"], tuple(files))
    except InputError:
        raise
    except OSError as error:  # It may well be sound, so do not pass it over.
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Corrupt(f"{NAME} is not a manifest") from None


def _verify(folder: Location, name: str, size: int | None, expected: Mapping[str, Any]) -> None:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise Corrupt(f"{NAME} names {name}, which is outside the checkpoint")
    if size is None:
        raise Corrupt(f"{name} is missing")
    if size != expected["bytes"]:
        raise Corrupt(f"{name} has {size} bytes, not {expected['bytes']}")
    if _measure(folder, name, size) != expected:
        raise Corrupt(f"{name} does not match its checksum")


def _measure(folder: Location, name: str, size: int) -> dict[str, Any]:
    """Of a tensor file, the start alone: each chunk has its own checksum, so that no rank need read them all."""
    covered = 1 << 30
    if PLUGIN in PurePosixPath(name).parts[:-1]:
        covered = 1 << 20
    elif name.endswith(".safetensors"):
        covered = min(covered, 8 + int.from_bytes(read_range(folder / name, 0, min(8, size)), "little"))
    return {"bytes": size, "sha256": hashlib.sha256(read_range(folder / name, 0, min(covered, size))).hexdigest()}


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


T = TypeVar("T")


class BaseStore(ABC):
    @abstractmethod
    def steps(self) -> list[int]:
        """Of those that are whole, in order."""

    @abstractmethod
    def path(self, step: int) -> Location: ...

    @abstractmethod
    def adding(self, step: int) -> AbstractContextManager[Location]:
        """An empty folder, to fill and then to seal. It is the step's checkpoint unless the block raises."""

    @abstractmethod
    def tidy(self, step: int) -> None:
        """Prepare to resume from `step`: set later checkpoints aside as corrupt, and delete unfinished ones."""

    @abstractmethod
    def keep_only(self, steps: Container[int]) -> None: ...

    def best(self, rewards: Mapping[int, float]) -> int | None:
        """Of the steps that have a checkpoint and a reward, the one with the highest."""
        return max((step for step in self.steps() if step in rewards), key=rewards.__getitem__, default=None)

    def newest(self, use: Callable[[Checkpoint], T]) -> T | None:
        """`use` the newest checkpoint that neither it nor the manifest finds corrupt. None if there are none at all."""
        problems = []
        for path in map(self.path, reversed(self.steps())):
            try:
                used = use(open_checkpoint(path))
            except Corrupt as problem:
                problems.append(f"The checkpoint {path} is corrupt: {problem}.")
                continue
            for text in problems:
                log.warning(f"{text} An earlier one is used.", extra={"event": "corrupt_checkpoint"})
            return used
        if problems:
            raise InputError(" ".join([*problems, "No earlier one is left. To start over, choose another output_dir."]))
        return None


def use_checkpoint(run: Path, store: BaseStore, step: int | None, use: Callable[[Checkpoint], T]) -> T:
    """The one that a user names, by a run's folder or by its own. Without a `step`, the newest that is sound."""
    path: Location = run
    if not (run / NAME).is_file():
        steps = store.steps()
        if not steps:
            raise InputError(f"{run} holds no checkpoints." if run.is_dir() else f"There is no folder {run}.")
        if step is None and (used := store.newest(use)) is not None:
            return used
        if step is None or step not in steps:
            raise InputError(f"{run} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
        path = store.path(step)
    try:
        checkpoint = open_checkpoint(path)
        if step not in (None, checkpoint.step):
            raise InputError(f"{path} is the checkpoint of step {checkpoint.step}, not {step}.")
        return use(checkpoint)
    except Corrupt as problem:
        raise InputError(f"The checkpoint {path} is corrupt: {problem}.") from None


class CheckpointStore(BaseStore):
    """On a disk, where a rename is the commit."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def tidy(self, step: int) -> None:
        for path in (self.path(later) for later in self.steps() if later > step):
            names = (path.with_name(f"corrupt-{number}-{path.name}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        for draft in self._folder.glob(".draft-*"):
            shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        draft = self._draft()
        try:
            draft.mkdir(parents=True)
            yield draft
            draft.rename(self.path(step))
            flush(self._folder, self._folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def keep_only(self, steps: Container[int]) -> None:
        for step in self.steps():
            if step not in steps:
                shutil.rmtree(self.path(step).rename(self._draft()), ignore_errors=True)

    def _draft(self) -> Path:
        return self._folder / f".draft-{secrets.token_hex(8)}"
