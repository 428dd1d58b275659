"""What several commands share."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file: Treadle's, or ms-swift's for Ray.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as optimizer.lr=2e-5.")
]
DataFile = Annotated[str, typer.Argument(metavar="FILE", help="Anything that data.train takes.")]
DataOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as data.columns.prompt=text.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]


def notes_on_stderr() -> AbstractContextManager[object]:
    from treadle.runs.display import Display

    return closing(Display(live=False))
