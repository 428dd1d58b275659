"""`treadle report`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.errors import printable


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="The default is report.html in the first.")] = None,
) -> None:
    """Write one HTML page of what a run learned, and print its path. It needs no network."""
    from treadle.runs.report import write_report

    folders = [run.expanduser() for run in runs]
    print(printable(str(write_report(folders, to.expanduser() if to else folders[0]))))
