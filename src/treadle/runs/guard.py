"""The guard: the detectors of `treadle explain` during a run, and guard.jsonl, the record of what it has decided.

All that it knows comes from the logs, so a resumed run decides as the unbroken one would have.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.config.schema import GuardConfig
from treadle.runs.explain.detectors import STALL, Trouble, last_good_step, troubles
from treadle.runs.explain.history import History
from treadle.runs.logs import Line, Logs

log = logging.getLogger(__name__)

LAG = 12  # Steps. Trouble that began more recently than this may not have shown yet.
_NOT_OF_THE_RATE = ("no_signal", "logprob_gap")  # A rewind would only meet these again.


class Guard:
    def __init__(self, config: GuardConfig, logs: Logs, signs: Mapping[str, float]) -> None:
        self.config = config
        self.history = History()
        self._logs = logs
        self._signs = signs
        self._said: set[str] = set()
        self._safe: dict[int, tuple[int, int]] = {}  # By step, as known then: the last good one, and the best.

    @property
    def decisions(self) -> list[Line]:
        return self._logs.read("guard")

    @property
    def rewinds_left(self) -> int:
        used = sum(it["action"] == "rewind" for it in self.decisions)
        return max(self.config.rewinds - used, 0) if self.config.action == "rewind" else 0

    def begin(self, precision: str) -> None:
        """Once the logs end at the step that the run goes on from."""
        self.history = History(precision, self._signs, self._logs.read("eval"))
        for line in self._logs.read("metrics"):
            self.history.add(line)
        self._note_safe()

    def add(self, line: Line) -> None:
        self.history.add(line)
        self._note_safe()

    def check(self) -> Trouble | None:
        """Warns of each kind once, and returns the first trouble that calls for more."""
        found = troubles(self.history)
        for trouble in found:
            if trouble.kind not in (*self._said, "no_signal"):  # The first flat step has had its own note.
                self._said.add(trouble.kind)
                log.warning(f"{trouble} {trouble.advice}", extra={"event": "trouble"})
        return next(filter(self._acts_on, found), None)

    def record(self, decision: Mapping[str, Any]) -> None:
        self._logs.append("guard", [decision])
        self._logs.sync()
        self._said.clear()

    def retained(self, stored: Sequence[int]) -> set[int]:
        """Of the checkpoints, those to keep for a rewind: the newest that is known to be good, the next, which will
        take its place, and the last before the best evaluation. Only the newest's step decides, never the timing."""
        if self.config.action == "warn" or not stored:
            return set()
        good, best = (
            max((it for it in stored if it <= step), default=0) for step in self._safe.get(stored[-1], (0, 0))
        )
        return {good, best, min((it for it in stored if it > good), default=0)}

    def _acts_on(self, trouble: Trouble) -> bool:
        if trouble.kind in _NOT_OF_THE_RATE:
            return self.config.action == "stop" and self.history.step - trouble.step + 1 >= STALL
        return self.config.action != "warn"

    def _note_safe(self) -> None:
        if self.config.action != "warn":
            step, scores = self.history.step, self._logs.held_out()
            best = max(reversed(scores), key=scores.__getitem__, default=0)
            self._safe[step] = min(step - LAG, last_good_step(self.history)), best
