"""A run's JSONL logs. Lines that a full disk refuses wait in memory, and a resume takes back those of lost steps."""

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
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.system.files import flush

log = logging.getLogger(__name__)

Line = dict[str, Any]

_EVALS = ("eval", "eval_samples", "eval_scores")
_BY_STEP = ("metrics", "samples", "influential", "sources", *_EVALS)
_LASTING = ("events", "guard")  # Going back to a checkpoint drops none of their lines.
LOG_FILES = [f"{name}.jsonl" for name in (*_BY_STEP, *_LASTING)]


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


def read_lines(path: Path) -> Iterator[Line]:
    """From outside a run, where a log may be missing, damaged or still growing."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line
            elif text.endswith(b"\n") and text.strip():  # The last may be half written.
                log.warning(f"{path}:{number}: this line cannot be read, and is left out.")
