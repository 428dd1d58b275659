"""When a run saves, and what it resumes from. One save is under way at a time, on a thread that only waits for it."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.checkpoint.store import BaseStore, Checkpoint, Corrupt, seal
from treadle.config.schema import CheckpointConfig
from treadle.errors import RunError, Superseded, WorkerFailed, WorkerLost
from treadle.protocols import State
from treadle.records import Progress
from treadle.system.urls import write_all

log = logging.getLogger(__name__)

ATTEMPTS = 2  # A writer that has died is only noticed by the first.
REMOTE_ATTEMPTS = 5
NOTE_SECONDS = 30


class RunLogs(Protocol):
    def sync(self) -> None:
        """Put every line so far on the disk, or raise `OSError`."""

    def held_out(self) -> Mapping[int, float]:
        """The reward at each step that was evaluated."""


class RunMirror(Protocol):
    """The copy of the run's folder that lies beside checkpoints at a URL. Both methods may raise `Superseded`."""

    def reach(self, seconds: float, given_up: Callable[[], bool]) -> None:
        """Wait until the store answers, or raise `OSError`."""

    def send(self) -> None:
        """Bring it up to date, or raise `OSError`."""


@dataclass(frozen=True)
class Contents:
    """What each of a run's checkpoints holds beside its tensors."""

    run: Mapping[str, Any]
    description: Mapping[str, bytes]


@dataclass
class CheckpointManager:
    config: CheckpointConfig
    silence: float
    store: BaseStore
    state: State
    contents: Contents
    logs: RunLogs
    saved: int = 0  # The step of the newest checkpoint.
    steps: int = 0  # Of the whole run.
    mirror: RunMirror | None = None
    storage: bytes | None = None  # The factory of `checkpoint.storage`, pickled.
    also_keep: Callable[[Sequence[int]], set[int]] = lambda _: set()  # Of the steps that are stored.

    def __post_init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "treadle-checkpoint")
        self._saving: Future[None] | None = None
        self._staged: Progress | None = None
        self._closed = False
        self.failed = False  # Whether the latest save did.

    def restore(self) -> Progress:
        """Load the newest sound checkpoint into the trainer. Without any, the run is at its start."""
        try:
            progress = self.store.newest(self._load) or Progress()
            self.store.tidy(progress.step)
        except OSError as error:
            raise RunError(f"{error.filename} cannot be reached: {error.strerror}. The same command resumes.") from None
        self.saved = progress.step
        if self.config.keep and (self.config.best or 0 < self.config.every < self.steps):
            self.state.prepare()  # The last step's alone can have the memory that training has done with.
        return progress

    def _load(self, checkpoint: Checkpoint) -> Progress:
        if problem := self.state.load(checkpoint.path, self.storage):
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
        try:
            if self.mirror:
                self.mirror.send()
        except OSError as error:
            log.warning(f"The last lines of the logs did not reach {error.filename}: {error.strerror}.")
        else:
            self._retain()

    def best(self) -> int | None:
        """With `checkpoint.best`, the step of the checkpoint that did best in evaluation."""
        with contextlib.suppress(OSError):  # It is only for a note at the end.
            return self.store.best(self.logs.held_out()) if self.config.best else None
        return None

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
        self.failed = True
        attempts = REMOTE_ATTEMPTS if self.mirror else ATTEMPTS
        for attempt in range(1, attempts + 1):
            try:
                if self.mirror:
                    self.mirror.reach(deadline - time.monotonic(), lambda: self._closed)
                self._attempt(progress, deadline - time.monotonic())
                self.saved, self.failed = progress.step, False
                return self._retain()
            except (WorkerLost, Superseded):
                raise
            except (RunError, OSError) as error:
                if self._closed:
                    return None
                again = attempt < attempts and time.monotonic() < deadline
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
            write_all(draft / "model", self.contents.description)
            try:
                self.state.write(draft, seconds, self.silence, self.storage)
            except WorkerLost:
                raise
            except RunError:
                self.state.stop_writing()  # All of them: the others may be waiting for the one that failed.
                raise
            self.logs.sync()  # Or a crash could lose lines of steps that will not be run again.
            if self.mirror:
                self.mirror.send()
            seal(draft, progress, self.contents.run)

    def _retain(self) -> None:
        if self.config.keep:
            with contextlib.suppress(OSError):  # The next save tries again.
                best = self.store.best(self.logs.held_out()) if self.config.best else None
                stored = self.store.steps()
                self.store.keep_only({*stored[-self.config.keep :], best or 0, *self.also_keep(stored)})
