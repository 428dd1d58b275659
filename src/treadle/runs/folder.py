"""The run folder: who may write in it, and what it says of the run."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from treadle.errors import InputError, RunError
from treadle.runs.logs import LOG_FILES, Events, Logs
from treadle.runs.mirror import Mirror
from treadle.runs.pinned import PINNED
from treadle.system.files import replace_text, replacing, write_files
from treadle.system.urls import Location, Url

THUMBNAILS = "thumbnails"  # A folder of the images that the logs of episodes name.
ABANDONED = "abandoned"  # A folder of the logs that the guard went back from, for each time that it did.
FORMAT = 1
LOCK = ".lock"
TOKEN = ".token"
EVALUATIONS = "evaluations"  # Where `treadle eval` writes. A run may start beside it.
WRITTEN = {"run.json", "config.yaml", "checkpoints", "model", "adapter", ABANDONED, *LOG_FILES}
_OURS = {LOCK, TOKEN, EVALUATIONS, PINNED, ".run.json.draft", "logs", "services.json", ".services.json.draft"}
_HARMLESS = {".DS_Store", "lost+found", *_OURS}


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output_dir: Path
    model_dir: Path  # What `from_pretrained` loads.
    metrics: list[dict[str, Any]]  # The lines of metrics.jsonl.
    evals: list[dict[str, Any]]  # The lines of eval.jsonl.


def read_facts(folder: Location) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        facts = json.loads(path.read_bytes())
        newer = facts["format"] > FORMAT
    except OSError:
        raise InputError(f"{folder} is not a run's folder: it has no run.json that can be read.") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{folder} holds a run.json that is not Treadle's. Choose another folder.") from None
    if newer:
        raise InputError(
            f"{path} has format {facts['format']}, and this Treadle reads formats up to {FORMAT}. Upgrade Treadle."
        )
    return facts


class RunFolder:
    def __init__(self, output_dir: str) -> None:
        """Takes the folder, or refuses. It is ours until `close`, or until this process dies."""
        self.name = output_dir
        self.path = Path(output_dir).expanduser().absolute()
        if "://" in output_dir:
            raise InputError(f"output_dir is the URL {output_dir}, but must be a folder that is mounted here.")
        self._lock = filelock.FileLock(self.path / LOCK, timeout=0, thread_local=False, fallback_to_soft=False)
        try:
            self._created = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()} - _HARMLESS
            if names and "run.json" not in names:
                raise self._refusal("already holds other files")
            (self.path / LOCK).touch()
        except OSError as error:
            raise self._refusal(f"cannot be used as a folder: {error.strerror}") from None
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise self._refusal("is in use by a run that is still going") from None
        except OSError:
            pass  # Some file systems have no locks.
        self.logs = Logs(self.path)
        self.events = Events(self.logs)
        self.changes: dict[str, str] = {}  # What a resume lets through, with its event, until its step is known.
        self.mirror: Mirror | None = None
        self.mirrored: dict[str, Any] = {}  # The mirror's run.json, until this command takes that run over.

    def _refusal(self, obstacle: str) -> InputError:
        return InputError(f"output_dir: {self.name} {obstacle}. Choose another with output_dir=...")

    def facts(self) -> dict[str, Any]:
        """What run.json says. A new folder has that of its mirror, or nothing."""
        return read_facts(self.path) if (self.path / "run.json").exists() else self.mirrored

    def take_over(self) -> None:
        """Of a run at a URL, once it is known to be this one: stop any other command that has it, and get its logs."""
        if not self.mirror:
            return
        try:
            self.mirror.claim()
            if self.mirrored:
                self._set_facts(self.facts())
                self.mirror.fetch_logs()
                self.mirror.fetch_folder(THUMBNAILS)
        except OSError as error:
            raise InputError(f"checkpoint.to: {error.filename} cannot be used: {error.strerror}.") from None
        self.mirrored = {}

    def reserve(self, facts: Mapping[str, Any]) -> None:
        """Mark the folder as that of a run that has yet to begin. Such a run.json has no `steps`."""
        try:
            self._set_facts({"format": FORMAT, **facts, "finished": False})
        except OSError as error:
            raise RunError(f"{self.path} cannot be written to: {error.strerror}.") from None

    def inherit_logs(self, parent: Path, step: int) -> None:
        self.logs.inherit(parent, step)
        if (parent / THUMBNAILS).is_dir():
            shutil.copytree(parent / THUMBNAILS, self.path / THUMBNAILS, dirs_exist_ok=True)

    def begin(self, facts: Mapping[str, Any], config_yaml: str) -> None:
        """`facts` are the choices that were made for the run, beyond its config."""
        parent = self.facts().get("parent")
        self.reserve({**facts, **({"parent": parent} if parent else {})})
        try:
            replace_text(self.path / "config.yaml", config_yaml)
        except OSError as error:
            raise RunError(f"{self.path} cannot be written to: {error.strerror}.") from None

    def finish(
        self, steps: int, descriptions: Mapping[str, Mapping[str, bytes]], write: Callable[[Path, bool], None]
    ) -> Result:
        """`model/` and `adapter/` each appear only once they are whole."""
        try:
            for name, files in descriptions.items():
                with replacing(self.path / name) as draft:
                    write_files(draft, files)
                    write(draft, name == "adapter")
            self.logs.sync()
            self._set_facts(self.facts() | {"steps": steps, "finished": True})
        except OSError as error:
            raise RunError(
                f"The model cannot be written to {self.path}: {error.strerror}. "
                "Once it can, the same command carries on from the last checkpoint."
            ) from None
        return self.result()

    def abandon(self, number: int) -> str:
        """Copy the logs as they stand, to a folder that reads as a run's. Returns its name."""
        self.logs.sync()
        with replacing(self.path / ABANDONED / str(number)) as draft:
            for name in ("run.json", "config.yaml", *LOG_FILES):
                for file in self.path.glob(name):
                    shutil.copyfile(file, draft / name)
        return f"{ABANDONED}/{number}"

    def result(self) -> Result:
        return Result(self.path, self.path / "model", self.logs.read("metrics"), self.logs.read("eval"))

    def close(self) -> None:
        self.events.close()
        (self.path / LOCK).unlink(missing_ok=True)
        self._lock.release()
        if self._created and not any(self.path.iterdir()):
            self.path.rmdir()

    def _set_facts(self, facts: Mapping[str, Any]) -> None:
        where = {"checkpoints": str(self.mirror.url)} if self.mirror else {}
        replace_text(self.path / "run.json", json.dumps({**facts, **where}, indent=2) + "\n")


def mirror_of(folder: Path, url: Url) -> Mirror:
    return Mirror(folder, url, LOG_FILES, (PINNED, THUMBNAILS))
