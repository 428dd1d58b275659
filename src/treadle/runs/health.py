"""Watches a run's numbers. It explains, once each, what would puzzle a user, and stops a run that cannot learn."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import RunError
from treadle.records import Group

log = logging.getLogger(__name__)

GAP_LIMITS = {"fp32": 1e-3, "bf16": 0.1}
PATIENCE = 3  # Steps in a row, for something that has never worked.
LATER_PATIENCE = 10  # For something that once did.


@dataclass
class Health:
    steps: int
    precision: str
    updates: int  # In a step.
    max_tokens: int
    rewarded: bool
    needs_rewards: bool  # Whether an episode without one is left out of the loss.
    has_teacher: bool

    def __post_init__(self) -> None:
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._worked: set[str] = set()

    def check(self, line: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self._stop_if_hopeless(line, groups)
        for topic, advice in self._advice(line).items():
            if topic not in self._said:
                self._said.add(topic)
                log.warning(f"Step {line['step']}: {advice}")

    def _stop_if_hopeless(self, line: Mapping[str, Any], groups: Sequence[Group]) -> None:
        for label in groups[0].episodes[0].scores:
            if self._persists(f"failures/{label}", line.get(f"failures/{label}") == 1):
                raise RunError(always_fails(label, groups))
        needs_scores = groups[0].episodes[0].scores and self.needs_rewards
        if needs_scores and self._persists("unscored", line["unscored"] == 1):
            raise RunError("No episode has been scored for some steps: every reward returned None or NaN, or failed.")
        if self._persists("gradient", line.get("skipped_updates") == self.updates):
            raise RunError("The gradient keeps being NaN or infinite. None of those updates reached the weights.")

    def _persists(self, trouble: str, present: bool) -> bool:
        if not present:
            self._worked.add(trouble)
        self._streaks[trouble] = self._streaks[trouble] + 1 if present else 0
        return self._streaks[trouble] >= (LATER_PATIENCE if trouble in self._worked else min(PATIENCE, self.steps))

    def _advice(self, line: Mapping[str, Any]) -> dict[str, str]:
        advice = {}
        if line["flat_groups"] == 1 and line["reward"] is not None and not self.has_teacher:
            advice["flat"] = (
                f"all groups are flat: each prompt's samples got the same reward (mean {line['reward']:.3g}), so there "
                "was nothing to learn. If it lasts, the task is solved, too hard or misgraded: read samples.jsonl, "
                "then try other prompts, partial credit or more batch.samples."
            )
        if line["truncated"] > 0.5 and self.rewarded:
            advice["truncated"] = (
                f"{line['truncated']:.0%} of completions were cut off at sampling.max_tokens "
                f"({self.max_tokens}), so the reward saw unfinished text. "
                "Raise it, unless the model is meant to learn to be brief."
            )
        limit = GAP_LIMITS[self.precision]
        if (line.get("logprob_gap") or 0) > limit:
            advice["gap"] = (
                f"logprob_gap is {line['logprob_gap']:.2g}, and rounding in {self.precision} explains at most "
                f"{limit:g}. The engine and the trainer disagree about the policy, which biases the gradient."
                + (" See whether precision: fp32 closes it." if self.precision != "fp32" else "")
            )
        if line.get("skipped_updates"):
            advice["gradient"] = "a gradient was not finite, so its update was skipped. See skipped_updates."
        return advice


def always_fails(label: str, groups: Sequence[Group]) -> str:
    what = "Every episode fails" if label == "agent" else f"The reward `{label}` fails on every call"
    return f"{what}. The last failure:\n{groups[-1].episodes[-1].failures[label]}"
