"""Everything that the loop reports, on its way to the run folder and the terminal."""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.records import Group, Outcome, Sampled
from treadle.runs.display import Display
from treadle.runs.folder import Result, RunFolder
from treadle.runs.health import Health
from treadle.runs.metrics import describe, describe_eval, staleness, transcripts


class Recorder:
    def __init__(
        self,
        config: Config,
        facts: Mapping[str, Any],
        descriptions: Mapping[str, Mapping[str, bytes]],
        codec: ChatTokenizer,
        folder: RunFolder,
        display: Display,
    ) -> None:
        """`facts` are for run.json. `descriptions` are `model/` and any `adapter/`, less the weights."""
        self._config = config
        self._facts = facts
        self._descriptions = descriptions
        self._codec = codec
        self._folder = folder
        self._display = display
        self._health = Health(config, facts["steps"], facts["precision"])
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last_line = 0.0

    def begin(self, step: int) -> bool:
        """Go on from the end of a step. Returns whether its evaluation has been recorded."""
        folder, earlier = self._folder, self._folder.facts()
        folder.begin(self._facts)
        evaluated = folder.logs.begin(step, self._config.data.eval_sets)
        folder.events.step = step
        folder.trackers.begin(folder.path, self._config, step)
        if earlier:
            message = f"Resuming after step {step}." if step else "There is no checkpoint yet, so this starts again."
            self._display.say(message, "bold")
            folder.events.add("resume", message)
        self._last_line = time.perf_counter()
        return evaluated

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._display.phase(name)
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start

    def step(self, step: int, sampled: Sampled, outcome: Outcome) -> None:
        groups = sampled.groups
        self._keep("samples", {"step": step}, transcripts(groups, self._codec, outcome.advantages))
        line = {"step": step, **describe(groups), **sampled.metrics, **outcome.metrics}
        line["flat_groups"] = statistics.fmean(group.flat for group in groups)
        if self._config.rollout.staleness:
            line["staleness"] = staleness(step, groups)
        now = time.perf_counter()
        line["seconds"] = now - self._last_line - self._seconds.pop("eval", 0) - self._seconds.pop("save", 0)
        line |= {f"seconds/{name}": seconds for name, seconds in self._seconds.items()}
        self._seconds.clear()
        self._last_line = now
        self._folder.logs.append("metrics", [line])
        self._folder.trackers.add(line)
        self._folder.events.step = step
        self._display.step(line, self._facts["steps"])
        self._health.check(line, groups)

    def evaluation(self, step: int, name: str, groups: Sequence[Group], divergence: float | None) -> None:
        self._keep("eval_samples", {"step": step, "set": name}, transcripts(groups, self._codec))
        line = describe_eval(step, name, groups, self._config.eval, divergence)
        self._folder.logs.append("eval", [line])
        self._folder.trackers.add(line, f"eval/{name}/")
        self._display.evaluation(line)

    def finish(self, write_weights: Callable[[Path, bool], None], best: int | None) -> Result:
        with self.phase("save"):
            result = self._folder.finish(self._descriptions, write_weights)
        if best:
            self._display.say(f"The checkpoint of step {best} did best in evaluation. `treadle export` takes --step.")
        self._display.say(f"The trained model is in {Path(self._config.output_dir) / 'model'}", "bold")
        return result

    def _keep(self, log: str, labels: dict[str, Any], episodes: Iterable[dict[str, Any]]) -> None:
        limit = self._config.log.samples
        self._folder.logs.append(
            log, (labels | e for e in itertools.islice(episodes, None if limit == "all" else limit))
        )
