"""When a run saves, and what it resumes from. One save is under way at a time, on a thread that only waits for it."""

import contextlib
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.checkpoint.store import Checkpoint, CheckpointStore, Corrupt, seal
from treadle.config.schema import CheckpointConfig
from treadle.errors import RunError, WorkerFailed, WorkerLost
from treadle.protocols import State
from treadle.records import Progress
from treadle.system.files import write_files

log = logging.getLogger(__name__)

ATTEMPTS = 2  # A writer that has died is only noticed by the first.
NOTE_SECONDS = 30


class RunLogs(Protocol):
    def sync(self) -> None:
        """Put every line so far on the disk, or raise `OSError`."""

    def held_out(self) -> Mapping[int, float]:
        """The reward at each step that was evaluated."""


@dataclass(frozen=True)
class Contents:
    """What each of a run's checkpoints holds beside its tensors."""

    run: Mapping[str, Any]
    description: Mapping[str, bytes]


@dataclass
class CheckpointManager:
    config: CheckpointConfig
    silence: float
    store: CheckpointStore
    state: State
    contents: Contents
    logs: RunLogs
    saved: int = 0  # The step of the newest checkpoint.

    def __post_init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "treadle-checkpoint")
        self._saving: Future[None] | None = None
        self._staged: Progress | None = None
        self._closed = False

    def restore(self) -> Progress:
        """Load the newest sound checkpoint into the trainer. Without any, the run is at its start."""
        progress = self.store.newest(self._load) or Progress()
        self.saved = progress.step
        self.store.tidy(self.saved)
        return progress

    def _load(self, checkpoint: Checkpoint) -> Progress:
        if problem := self.state.load(checkpoint.path):
            raise Corrupt(problem)
        return checkpoint.progress

    def due(self, step: int, evaluated: bool) -> bool:
        every = self.config.every
        return (every > 0 and step % every == 0) or (evaluated and self.config.best)

    def stage(self, progress: Progress) -> None:
        """Copy the trainer's state, once the last save is done with the buffers. The trainer must be awake."""
        self.wait()
        if self.config.keep and progress.step > self.saved:
            self.state.stage()
            self._staged = progress

    def write(self) -> None:
        """Start on what has been staged, if anything. The step's own lines must be in the logs by now."""
        if staged := self._staged:
            self._saving, self._staged = self._thread.submit(self._save, staged), None

    def finish(self) -> None:
        """After the last evaluation, which can change the best checkpoint."""
        self.wait()
        self._retain()

    def best(self) -> int | None:
        """With `checkpoint.best`, the step of the checkpoint that did best in evaluation."""
        return self.store.best(self.logs.held_out()) if self.config.best else None

    def close(self) -> None:
        """Whatever is still being written is given up, once the trainer goes."""
        self._closed = True
        self._thread.shutdown(wait=False)

    def wait(self) -> None:
        """For the save that is under way."""
        if saving := self._saving:
            if wait([saving], NOTE_SECONDS).not_done:
                log.warning("Waiting for a checkpoint to be written. If that is common, raise checkpoint.every.")
            self._saving = None
            saving.result()

    def _save(self, progress: Progress) -> None:
        deadline = time.monotonic() + self.config.timeout
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._attempt(progress, deadline - time.monotonic())
                self.saved = progress.step
                return self._retain()
            except WorkerLost:
                raise
            except (RunError, OSError) as error:
                if self._closed:
                    return None
                again = attempt < ATTEMPTS and time.monotonic() < deadline
                cause = error.cause if isinstance(error, WorkerFailed) else str(error)
                cause = " ".join(cause.split()).rstrip(".")
                outcome = "It is tried again." if again else "Training goes on, and earlier checkpoints are kept."
                log.warning(
                    f"The checkpoint of step {progress.step} failed: {cause}. {outcome}",
                    extra={"event": "failed_checkpoint"},
                )
                if not again:
                    break
        return None

    def _attempt(self, progress: Progress, seconds: float) -> None:
        with self.store.adding(progress.step) as draft:
            write_files(draft / "model", self.contents.description)
            try:
                self.state.write(draft, seconds, self.silence)
            except WorkerLost:
                raise
            except RunError:
                self.state.stop_writing()  # All of them: the others may be waiting for the one that failed.
                raise
            self.logs.sync()  # Or a crash could lose lines of steps that will not be run again.
            seal(draft, progress, self.contents.run)

    def _retain(self) -> None:
        if self.config.keep:
            with contextlib.suppress(OSError):  # The next save tries again.
                self.store.keep_only({*self.store.steps()[-self.config.keep :], self.best() or 0})
