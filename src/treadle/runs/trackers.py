"""Copies of a run's metrics for TensorBoard and wandb. The run folder is the record, so their failures end nothing."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle.errors import InputError, summary

log = logging.getLogger(__name__)


class TensorBoard:
    def __init__(self, folder: Path, settings: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else 0)  # Hides lost steps.

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, folder: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        known = folder / "wandb-id"
        earlier = known.read_text() if known.exists() else None
        self._run = wandb.init(
            id=earlier, resume="allow", name=folder.name, dir=folder, config=dict(settings), reinit="create_new"
        )
        known.write_text(self._run.id)
        self._run.define_metric("*", step_metric="step")  # Its own count of steps cannot go back after a crash.

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, type[TensorBoard | Wandb]] = {"tensorboard": TensorBoard, "wandb": Wandb}


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        if not getattr(find_spec(name), "origin", None):  # A folder of that name would import, too.
            raise InputError(f"log.to names {name}, which is not installed. Install Treadle's `{name}` extra.")


class Trackers:
    def __init__(self, names: Iterable[str], folder: Path, settings: Mapping[str, Any]) -> None:
        """`settings` are shown beside the curves."""
        self._names = dict.fromkeys(names)
        self._folder = folder
        self._settings = settings
        self._open: dict[str, TensorBoard | Wandb] = {}

    def begin(self, step: int) -> None:
        for name in self._names:
            with self._forgiving(name):
                self._open[name] = _KINDS[name](self._folder, self._settings, step)

    def add(self, line: Mapping[str, Any], prefix: str = "") -> None:
        values = {f"{prefix}{key}": it for key, it in line.items() if key != "step" and isinstance(it, int | float)}
        for name, tracker in list(self._open.items()):
            with self._forgiving(name):
                tracker.add(line["step"], values)

    def close(self) -> None:
        for name in list(self._open):
            with self._forgiving(name):
                self._open.pop(name).close()

    @contextlib.contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"Logging to {name} failed, and the run goes on. {summary(error)}")
