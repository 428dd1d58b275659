"""`treadle doctor`."""

import dataclasses
import json
import textwrap
from typing import Annotated

import typer

from treadle.cli.arguments import AsJson
from treadle.errors import printable

Only = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Run only the checks whose names hold this.")]


def doctor(only: Only = None, as_json: AsJson = False) -> None:
    """Check this machine's fast paths against reference implementations, on tiny random models and with no network."""
    from treadle.doctor.runner import run_checks

    verdicts = []
    for verdict in run_checks(only or ()):
        verdicts.append(verdict)
        if not as_json:
            first, _, rest = printable(verdict.detail).partition("\n")
            print(f"{verdict.status:<8}{verdict.name}: {first}\n{textwrap.indent(rest, ' ' * 8)}".rstrip(), flush=True)
    if as_json:
        print(json.dumps({"checks": [dataclasses.asdict(verdict) for verdict in verdicts]}))
    if any(verdict.status == "failed" for verdict in verdicts):
        raise typer.Exit(1)
