"""`treadle compare`."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from treadle.cli.arguments import AsJson, notes_on_stderr
from treadle.errors import InputError, printable

Runs = Annotated[
    list[str], typer.Argument(metavar="RUN RUN...", help="Each is RUN, RUN@STEP, or a file from `treadle eval --to`.")
]


def compare(runs: Runs, as_json: AsJson = False) -> None:
    """Show the settings that differ, and each held-out difference from the first with its confidence interval."""
    if len(runs) < 2:
        raise InputError(f"compare takes two or more. For what one run has learned, give it {runs[0]}@0 {runs[0]}.")
    show_comparison(runs, as_json)


def show_comparison(runs: Sequence[str], as_json: bool) -> None:
    from treadle.runs import comparison
    from treadle.runs.scores import read_evaluated

    with notes_on_stderr():
        result = comparison.compare([read_evaluated(run) for run in runs])
    print(json.dumps(result) if as_json else printable(comparison.as_text(result)))
