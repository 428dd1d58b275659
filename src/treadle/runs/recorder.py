"""Everything that the loop reports, on its way to the run folder, the terminal, TensorBoard and wandb.

The run folder is the record, so a tracker's failure ends nothing.
"""

import contextlib
import itertools
import logging
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import EvalConfig
from treadle.config.schema import LogConfig
from treadle.errors import InputError, summary
from treadle.records import Group, Outcome, Sampled
from treadle.runs.display import Display
from treadle.runs.folder import THUMBNAILS, Result, RunFolder
from treadle.runs.guard import Guard
from treadle.runs.metrics import Health, describe, describe_eval, describe_sources, images_of, transcripts
from treadle.runs.scores import score_line
from treadle.runs.signals import describe_signals, influential
from treadle.runs.sources import SourceLog

log = logging.getLogger(__name__)

THUMBNAIL_PIXELS = 128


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
            id=earlier,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or folder.name,  # An argument would win over wandb's own variable.
            dir=os.environ.get("WANDB_DIR") or folder,
            config=dict(settings),
            reinit="create_new",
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


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    trackers: Trackers
    health: Health
    codec: ChatTokenizer
    log: LogConfig
    eval: EvalConfig
    config_yaml: str
    facts: Mapping[str, Any]  # For run.json.
    descriptions: Mapping[str, Mapping[str, bytes]]  # The files of `model/` and any `adapter/`, less the weights.
    sources: SourceLog
    guard: Guard

    def __post_init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last_line = 0.0

    def begin(self, step: int, eval_sets: Collection[str]) -> bool:
        """Go on from the end of a step. Returns whether its evaluation has been recorded."""
        folder = self.folder
        resumes = "steps" in folder.facts()
        folder.begin(self.facts, self.config_yaml)
        evaluated = folder.logs.begin(step, eval_sets)
        folder.events.step = step
        self.trackers.begin(step)
        if resumes:
            message = f"Resuming after step {step}." if step else "There is no checkpoint yet, so this starts again."
            self.display.say(message, "bold")
            folder.events.add("resume", message)
        for change, event in folder.changes.items():
            log.warning(f"From step {step + 1} on: {change}.", extra={"event": event})
        folder.changes.clear()
        self.sources.begin(step)
        self.guard.begin(self.facts["precision"])
        self._last_line = time.perf_counter()
        return evaluated

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.display.phase(name)
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start

    def step(self, step: int, sampled: Sampled, outcome: Outcome) -> None:
        groups = sampled.groups
        self._save_thumbnails(groups)
        self._keep(
            "samples", {"step": step}, transcripts(groups, self.codec, outcome.advantages, outcome.turn_advantages)
        )
        self._keep("influential", {"step": step}, influential(groups, outcome, self.codec))
        line = {"step": step, **describe(groups), **describe_signals(groups), **sampled.metrics, **outcome.metrics}
        line["flat_groups"] = statistics.fmean(group.flat for group in groups) if groups else None
        line |= describe_sources(groups)
        now = time.perf_counter()
        line["seconds"] = now - self._last_line - self._seconds.pop("eval", 0) - self._seconds.pop("save", 0)
        line |= {f"seconds/{name}": seconds for name, seconds in self._seconds.items()}
        self._seconds.clear()
        self._last_line = now
        self.folder.logs.append("metrics", [line])
        self.guard.add(line)
        self.trackers.add(line)
        self.folder.events.step = step
        self.display.step(line, self.facts["steps"])
        if groups:
            self.health.check(line, groups)

    def evaluation(self, step: int, name: str, groups: Sequence[Group], measured: Mapping[str, Any]) -> None:
        self._save_thumbnails(groups)
        self._keep("eval_samples", {"step": step, "set": name}, transcripts(groups, self.codec))
        line = describe_eval(step, name, groups, self.eval, measured)
        self.folder.logs.append("eval_scores", [score_line(step, name, groups)])
        self.folder.logs.append("eval", [line])
        self.guard.history.evals.append(line)
        self.trackers.add(line, f"eval/{name}/")
        self.display.evaluation(line)

    def finish(self, steps: int, write_weights: Callable[[Path, bool], None], best: int | None) -> Result:
        with self.phase("save"):
            result = self.folder.finish(steps, self.descriptions, write_weights)
        if best:
            self.display.say(f"The checkpoint of step {best} did best in evaluation. `treadle export` takes --best.")
        self.display.say(f"The trained model is in {Path(self.folder.name) / 'model'}", "bold")
        return result

    def _keep(self, log: str, labels: dict[str, Any], episodes: Iterable[dict[str, Any]]) -> None:
        self.folder.logs.append(log, (labels | episode for episode in itertools.islice(episodes, self.log.limit)))

    def _save_thumbnails(self, groups: Sequence[Group]) -> None:
        """Once each, of the images that the kept transcripts name."""
        kept = itertools.islice((episode for group in groups for episode in group.episodes), self.log.limit)
        for name, image in (pair for episode in kept for pair in images_of(episode).items()):
            path = self.folder.path / THUMBNAILS / f"{name}.jpg"
            if not path.exists():
                with contextlib.suppress(OSError):  # The line itself then reports a full disk.
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(image.saved("jpeg", THUMBNAIL_PIXELS))
