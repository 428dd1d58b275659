"""The run folder: who may write in it, and how."""

import fcntl
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from treadle.config import Config
from treadle.errors import InputError

FORMAT = 1
_LOGS = ("metrics", "eval", "samples", "eval_samples")


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output_dir: Path
    model_dir: Path  # What `from_pretrained` loads.
    metrics: list[dict[str, Any]]  # The lines of metrics.jsonl.
    evals: list[dict[str, Any]]  # The lines of eval.jsonl.


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Takes the folder, or refuses. It is ours until `close`, or until this process dies."""
        self.path = Path(config.output_dir).expanduser().absolute()
        self._config = _resolved(config)
        if "://" in config.output_dir:
            raise InputError(f"output_dir is the URL {config.output_dir}, but must be a folder that is mounted here.")
        try:
            self._created = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"output_dir: {config.output_dir} cannot be used as a folder: {error.strerror}.") from None
        if obstacle := self._obstacle():
            os.close(self._lock)
            raise InputError(f"output_dir: {config.output_dir} {obstacle}. Choose another with output_dir=...")

    def _obstacle(self) -> str | None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "is in use by a run that is still going"
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        if not os.access(self.path, os.W_OK):
            return "cannot be written to"
        names = {entry.name for entry in self.path.iterdir()} - {".DS_Store"}
        if names and "run.json" not in names:
            return "already holds other files"
        # The same run may start again if it never trained, as after a mistake in a reward.
        untrained = names <= {"run.json", "config.yaml", "eval.jsonl", "eval_samples.jsonl"} and "config.yaml" in names
        if names and not (untrained and (self.path / "config.yaml").read_text("utf-8") == self._config):
            return "already holds a run, which is never overwritten"
        return None

    def begin(self, facts: Mapping[str, Any]) -> None:
        """`facts` are the choices that were made for the run, beyond its config."""
        (self.path / "run.json").write_text(json.dumps({"format": FORMAT, **facts}, indent=2) + "\n")
        (self.path / "config.yaml").write_text(self._config, "utf-8")
        for name in _LOGS:
            (self.path / f"{name}.jsonl").unlink(missing_ok=True)

    def append(self, log: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(f"{to_json(line)}\n" for line in lines)

    def read(self, log: str) -> list[dict[str, Any]]:
        path = self.path / f"{log}.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def finish(self, save_model: Callable[[Path], None]) -> Result:
        """`model/` appears only once it is whole."""
        save_model(draft := self.path / "model.partial")
        return Result(self.path, draft.rename(self.path / "model"), self.read("metrics"), self.read("eval"))

    def close(self) -> None:
        if self._created and not any(self.path.iterdir()):
            self.path.rmdir()
        os.close(self._lock)


def _resolved(config: Config) -> str:
    values = config.model_copy(update={"eval": config.evaluation}).model_dump(mode="json", fallback=repr)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def to_json(line: Mapping[str, Any]) -> str:
    """Strict JSON on one line: NaN and infinity become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()})
