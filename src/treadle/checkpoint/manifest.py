"""One checkpoint's `checkpoint.json`: what the run was, where it stood, and a checksum of every other file."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from treadle.errors import InputError
from treadle.records import Position, Progress
from treadle.system.files import flush

FORMAT = 1
NAME = "checkpoint.json"


class Corrupt(Exception):
    """A checkpoint is not as it was written. The message says which file, and how."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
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


def seal(folder: Path, progress: Progress, run: Mapping[str, Any]) -> None:
    """Write the manifest of what the folder holds, and make all of it durable."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    manifest = {
        "format": FORMAT,
        "step": progress.step,
        "position": {"cursor": progress.position.cursor, "pending": list(progress.position.pending)},
        **({"state": progress.state} if progress.state else {}),
        "run": run,
        "files": {path.relative_to(folder).as_posix(): _measure(path) for path in files},
    }
    (folder / NAME).write_text(json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1) + "\n")
    flush(*folder.rglob("*"), folder)


def open_checkpoint(path: Path) -> Checkpoint:
    """Checks all but the tensors' bytes, which are checked as they are read."""
    try:
        manifest = json.loads((path / NAME).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{path} has checkpoint format {manifest['format']}, and this Treadle reads formats up to {FORMAT}. "
                "Upgrade Treadle."
            )
        if manifest.pop("sha256") != _digest(manifest):
            raise Corrupt(f"{NAME} does not match its own checksum")
        for name, expected in manifest["files"].items():
            _verify(path, name, expected)
        position = Position(manifest["position"]["cursor"], tuple(manifest["position"]["pending"]))
        progress = Progress(manifest["step"], position, manifest.get("state", {}))
        return Checkpoint(path, progress, manifest["run"], tuple(manifest["files"]))
    except FileNotFoundError as error:
        raise Corrupt(f"{os.path.relpath(error.filename, path)} is missing") from None
    except InputError:
        raise
    except OSError as error:  # It may well be sound, so do not pass it over.
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Corrupt(f"{NAME} is not a manifest") from None


def _verify(folder: Path, name: str, expected: Mapping[str, Any]) -> None:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise Corrupt(f"{NAME} names {name}, which is outside the checkpoint")
    size = (folder / name).stat().st_size
    if size != expected["bytes"]:
        raise Corrupt(f"{name} has {size} bytes, not {expected['bytes']}")
    if _measure(folder / name) != expected:
        raise Corrupt(f"{name} does not match its checksum")


def _measure(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    with path.open("rb") as file:
        # Of a tensor file, the header alone: each chunk has its own checksum, so that no rank need read them all.
        covered = 8 + int.from_bytes(file.read(8), "little") if path.suffix == ".safetensors" else size
        file.seek(0)
        return {"bytes": size, "sha256": hashlib.sha256(file.read(min(covered, size, 1 << 30))).hexdigest()}


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
