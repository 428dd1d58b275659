"""Progress on standard error: a line a step, and on a terminal a live bar below them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from treadle.errors import printable
from treadle.records import Prompt
from treadle.system import progress

_STEP_FIELDS = {
    "reward": "reward {:.3f}",
    "divergence": "divergence {:.4f}",
    "teacher_kl": "teacher {:.3f}",
    "loss": "loss {:.3g}",
    "accuracy": "accuracy {:.2f}",
    "critic/loss": "critic {:.3g}",
    "grad_norm": "grad {:.3g}",
    "entropy": "entropy {:.3g}",
    "logprob_gap": "gap {:.0e}",
    "completion_tokens": "tokens {}",
    "flat_groups": "flat {:.0%}",
    "truncated": "cut {:.0%}",
    "seconds": "{:.1f} s",
}
_PROMPT_CHARACTERS = 4000


class Display(logging.Handler):
    """While it is open, it also shows what any part of Treadle logs."""

    def __init__(self, live: bool = True) -> None:
        super().__init__(logging.INFO)
        self._notes: set[str] = set()
        self.has_shown_prompt = False
        self._console = Console(stderr=True, soft_wrap=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Progress(
            TextColumn("{task.description:<8}"),
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._counting: TaskID | None = None
        logging.getLogger("treadle").addHandler(self)
        if live and self._console.is_terminal:
            self._bar.start()
            progress.watchers.append(self._count)

    def close(self) -> None:
        logging.getLogger("treadle").removeHandler(self)
        if self._bar.live.is_started:
            progress.watchers.remove(self._count)
            self._bar.stop()
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        if (note := record.getMessage()) not in self._notes:  # Each role finds the same things in its model.
            self._notes.add(note)
            self.say(f"Note: {note}", "yellow")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def prompt(self, prompt: Prompt, rendered: str, replies: Sequence[str] = ()) -> None:
        self.has_shown_prompt = True
        if (extra := len(rendered) - _PROMPT_CHARACTERS) > 0:
            half = _PROMPT_CHARACTERS // 2
            rendered = f"{rendered[:half]}\n[{extra} characters are not shown]\n{rendered[-half:]}"
        self.say(f"The first prompt ({prompt.file}:{prompt.line}), as the model reads it:", "bold")
        self.say(rendered, "cyan")
        for kind, reply in zip(("chosen ", "rejected ") if replies[1:] else ("",), replies, strict=False):
            self.say(f"Its {kind}reply, as it trains:", "bold")
            self.say(reply[:_PROMPT_CHARACTERS], "cyan")
        if not replies:
            self.say(f"Its gold answer: {'(none)' if prompt.answer is None else prompt.answer}", "bold")

    def phase(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def _count(self, doing: str | None, done: int, total: int | None) -> None:
        """While a long loop runs, its bar takes the place of the steps'."""
        if doing and self._counting is None:
            self._counting = self._bar.add_task(doing, total=total, completed=done)
        elif doing and self._counting is not None:
            self._bar.update(self._counting, completed=done)
        elif self._counting is not None:
            self._bar.remove_task(self._counting)
            self._counting = None
        self._bar.update(self._task, visible=not doing)

    def step(self, line: Mapping[str, Any], steps: int) -> None:
        known = {key for key, value in line.items() if value is not None}
        known -= set() if "reward" in known else {"flat_groups"}
        fields = [form.format(line[key]) for key, form in _STEP_FIELDS.items() if key in known]
        self.say("  ".join([f"step {line['step']}/{steps}", *fields, *_failures(line)]))
        self._bar.update(self._task, completed=line["step"], total=steps)

    def evaluation(self, line: Mapping[str, Any]) -> None:
        self.say(f"step {line['step']}  {eval_summary(line)}", "green")


def eval_summary(line: Mapping[str, Any]) -> str:
    parts = [key for key in line if key.startswith("rewards/")]
    shown = ["reward", *(parts if len(parts) > 1 else ())] if parts else []
    shown += [key for key in line if key.startswith(("pass@", "divergence", "loss", "accuracy"))]
    fields = [f"{key} {'none' if line[key] is None else format(line[key], '.3f')}" for key in shown]
    return "  ".join([f"{line['set']} ({line['count']} prompts)", *fields, *_failures(line)])


def _failures(line: Mapping[str, Any]) -> list[str]:
    return [f"{key} {share:.0%}" for key, share in line.items() if key.startswith("failures/") and share]
