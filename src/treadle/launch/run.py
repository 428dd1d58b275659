"""The Python interface to training: `train`, `Run`, and the `Step` that its loop is written with."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

from treadle.accelerator.device import release_memory
from treadle.config import Config, ConfigSource, load_config
from treadle.errors import InputError, RunError, WentBack
from treadle.launch.audit import warn_of_findings
from treadle.launch.opening import open_run
from treadle.launch.placement import launched
from treadle.launch.training import Training
from treadle.records import Group, Outcome, Prompt
from treadle.runs.display import Display
from treadle.runs.folder import Result, RunFolder

StartFrom = str | os.PathLike[str] | None


def train(
    config: ConfigSource, overrides: Sequence[str] = (), *, start_from: StartFrom = None, restart: bool = False
) -> Result:
    """Train from a YAML file, a dict or a `Config`, with overrides such as `optimizer.lr=2e-5`.

    `start_from` branches from `RUN`, `RUN@STEP` or a checkpoint. `restart` first sets aside what `output_dir` holds.
    """
    with Run(config, overrides, start_from=start_from, restart=restart) as run:
        return run.train()


class Step:
    """One turn of `Run.steps`. After it come the weight sync, the metrics, and any checkpoint and evaluation."""

    def __init__(self, training: Training, number: int) -> None:
        self._training = training
        self.number = number  # From 1.

    @property
    def state(self) -> dict[str, Any]:
        """Yours, from step to step. Checkpoints keep it, so it must be JSON."""
        return self._training.state

    def sample(self, rows: Iterable[Mapping[str, Any] | str | Prompt] | None = None) -> list[Group]:
        """A scored group for each of the data's next `batch.prompts` prompts, or for each of your own rows."""
        self._require_current()
        if isinstance(rows, str | Mapping):
            raise InputError("step.sample takes a list of rows, and was given a single one.")
        return self._training.sample(None if rows is None else list(rows))

    def learn(self, groups: Iterable[Group]) -> Outcome:
        """Give groups to the configured algorithm. With none, nothing happens."""
        self._require_current()
        groups = list(groups)
        if not all(isinstance(group, Group) and group.episodes for group in groups):
            raise InputError("step.learn takes a list of groups, as step.sample returns, each with some episodes.")
        return self._training.learn(groups) if groups else Outcome([], {})

    def _require_current(self) -> None:
        if self.number != self._training.step:
            raise RunError(f"Step {self.number} is over.")


class Run:
    """One training run. As a context manager it starts on entry and closes on exit."""

    def __init__(
        self,
        config: ConfigSource,
        overrides: Sequence[str] = (),
        *,
        start_from: StartFrom = None,
        restart: bool = False,
    ) -> None:
        self.config: Config = load_config(config, overrides)
        if not isinstance(start_from, str | os.PathLike | None) or start_from == "":
            raise InputError(f"start_from is a run's folder, RUN@STEP or a checkpoint's, not {start_from!r:.60}.")
        self._file = os.fspath(config) if isinstance(config, str | os.PathLike) else None
        self._start_from = None if start_from is None else os.fspath(start_from)
        self._restart = restart
        self.base_url: str | None = None  # Of its gateway, once it has started one.
        self._stack = ExitStack()
        self._training: Training | None = None
        self._folder: RunFolder | None = None
        self._trained = False

    def start(self) -> Self:
        """Check every input, then load the model. Nothing is left running if that fails."""
        if self._folder is None:
            with ExitStack() as stack:
                stack.enter_context(launched(self.config))
                stack.callback(release_memory)
                display = stack.enter_context(closing(Display()))
                inputs, folder = open_run(self.config, self._file, self._start_from, self._restart, display, stack)
                self._restart = False  # Even if this start fails, and is tried again.
                warn_of_findings(inputs)
                training = Training(inputs, folder, display)
                stack.callback(training.stop)
                training.start()
                self._training, self._folder, self.base_url = training, folder, training.gateway
                self._stack = stack.pop_all()
            self._earlier_error = sys.exception()
        return self

    def steps(self) -> Iterator[Step]:
        """The steps that are left. When they end, or when the run closes after a `break`, the model is written."""
        training = self._open()
        for number in training.steps():
            yield Step(training, number)

    def train(self) -> Result:
        """Train for the steps that are left, and save the model. It starts the run if need be."""
        while True:
            with suppress(WentBack):
                for step in self.steps():
                    step.learn(step.sample())
                self._trained = True
                return self.finish()

    def finish(self) -> Result:
        """End the run where it stands, with a checkpoint, an evaluation and its model."""
        training = self.start()._training
        if training is None:
            raise RunError("This run is closed. Make a new Run.")
        return training.finish()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        return self._folder.logs.read("metrics") if self._folder else []

    @property
    def evals(self) -> list[dict[str, Any]]:
        """The lines of eval.jsonl so far."""
        return self._folder.logs.read("eval") if self._folder else []

    def close(self) -> None:
        """Stop the workers and free the model. It is safe to call at any time, and twice."""
        training, self._training = self._training, None
        with self._stack:
            if training:
                error = sys.exception()  # That which is on its way out of a `with` or through a `finally`.
                training.leave(None if error is self._earlier_error else error)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Training:
        self.start()
        if self._training is None or self._trained:
            raise RunError("This run has already trained, or is closed. Make a new Run.")
        return self._training
