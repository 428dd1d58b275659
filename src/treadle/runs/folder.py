"""The run folder: who may write in it, what it says of the run, and its JSONL logs.

Lines that a full disk refuses wait in memory, and a resume takes back those of lost steps.
"""

import datetime
import json
import logging
import math
import os
import re
import shutil
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from treadle.errors import InputError, RunError
from treadle.runs.mirror import Mirror
from treadle.runs.pinned import PINNED
from treadle.system.files import flush, replace_text, replacing, write_files
from treadle.system.urls import Location, Url

log = logging.getLogger(__name__)

THUMBNAILS = "thumbnails"  # A folder of the images that the logs of episodes name.
ABANDONED = "abandoned"  # A folder of the logs that the guard went back from, for each time that it did.
_EVALS = ("eval", "eval_samples", "eval_scores")
_BY_STEP = ("metrics", "samples", "influential", "sources", *_EVALS)
_LASTING = ("events", "guard")  # Going back to a checkpoint drops none of their lines.


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: defaultdict[str, bytes] = defaultdict(bytes)
        self._lock = threading.Lock()  # The checkpoints' thread uses them too.
        self._open = False

    def begin(self, step: int, sets: Collection[str]) -> bool:
        """Go on from the end of a step. Returns whether its evaluation, on all these sets, is already there."""
        with self._lock:
            for name in _BY_STEP:
                self._unwritten.pop(name, None)
                self._truncate(name, step)
            for name in _LASTING:
                self._truncate(name, math.inf)
            self._open = True
        # A run that starts again may do so with another model or other rewards.
        evaluated = step > 0 and {line["set"] for line in self.read("eval") if line["step"] == step} >= set(sets)
        for name in () if evaluated else _EVALS:
            self._truncate(name, step - 1)
        self.append("events", [])
        return evaluated

    def inherit(self, parent: Path, step: int) -> None:
        """Start with another run's lines, up to the end of a step."""
        for name in _BY_STEP:
            self._path(name).unlink(missing_ok=True)
            for theirs in parent.glob(f"{name}.jsonl"):
                shutil.copyfile(theirs, self._path(name))
            self._truncate(name, step)

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(f"{to_json(line)}\n" for line in lines).encode()
        try:
            with self._lock:
                self._unwritten[name] += text
                self._write()
        except OSError as error:
            log.warning(f"The logs cannot be written ({error.strerror}). Their lines are held until they can.")

    def sync(self) -> None:
        with self._lock:
            self._write()
        flush(*self._folder.glob("*.jsonl"))

    def read(self, name: str) -> list[dict[str, Any]]:
        with self._lock:
            path = self._path(name)
            text = path.read_bytes() if path.exists() else b""
        return [json.loads(line) for line in text.split(b"\n")[:-1] if line.strip()]  # The last may be half written.

    def held_out(self) -> dict[int, float]:
        """At each step that was evaluated, the sets' mean reward, or else minus their divergence or loss."""
        rewards = defaultdict(list)
        for line in self.read("eval"):
            cost = line.get("divergence", line.get("loss"))
            if line["reward"] is not None:
                rewards[line["step"]].append(line["reward"])
            elif cost is not None and not any(key.startswith("rewards/") for key in line):
                rewards[line["step"]].append(-cost)
        return {step: statistics.fmean(values) for step, values in rewards.items()}

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.jsonl"

    def _write(self) -> None:
        for name in self._unwritten if self._open else ():
            while text := self._unwritten[name]:
                with self._path(name).open("ab", buffering=0) as file:
                    self._unwritten[name] = text[file.write(text) :]

    def _truncate(self, name: str, last: float) -> None:
        """Drop the lines of later steps, and one that a crash left half written."""
        if (path := self._path(name)).exists():
            end = 0
            with path.open("rb") as file:
                for line in file:
                    step = re.match(rb'{"step": ?(\d+)', line)
                    if line.endswith(b"\n") and step and int(step[1]) <= last:
                        end = file.tell()
            os.truncate(path, end)


class Events(logging.Handler):
    """While it is open, what Treadle logs with `extra={"event": ...}` also goes to events.jsonl."""

    def __init__(self, logs: Logs) -> None:
        super().__init__()
        self._logs = logs
        self.step = 0  # The last that was finished.
        self.addFilter(lambda record: hasattr(record, "event"))
        logging.getLogger("treadle").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.add(vars(record)["event"], record.getMessage())

    def add(self, event: str, message: str) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._logs.append("events", [{"step": self.step, "time": time, "event": event, "message": message}])

    def close(self) -> None:
        logging.getLogger("treadle").removeHandler(self)
        super().close()


def to_json(line: Mapping[str, Any]) -> str:
    """Strict JSON on one line: NaN and infinity become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()})


FORMAT = 1
LOCK = ".lock"
TOKEN = ".token"
EVALUATIONS = "evaluations"  # Where `treadle eval` writes. A run may start beside it.
WRITTEN = {
    "run.json",
    "config.yaml",
    "checkpoints",
    "model",
    "adapter",
    ABANDONED,
    *(f"{it}.jsonl" for it in (*_BY_STEP, *_LASTING)),
}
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
            for name in ("run.json", "config.yaml", *(f"{it}.jsonl" for it in (*_BY_STEP, *_LASTING))):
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
    return Mirror(folder, url, [f"{name}.jsonl" for name in (*_BY_STEP, *_LASTING)], (PINNED, THUMBNAILS))
