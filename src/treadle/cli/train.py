"""`treadle train`."""

from typing import Annotated

import typer

from treadle.cli.arguments import ConfigFile, Overrides

AllowChanges = Annotated[bool, typer.Option("--allow-changes", help="Resume although settings or data have changed.")]

StartFrom = Annotated[
    str | None, typer.Option("--from", metavar="RUN[@STEP]", help="Branch from another run's checkpoint.")
]
Restart = Annotated[bool, typer.Option("--restart", help="Set aside what output_dir holds, and begin again.")]


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    allow_changes: AllowChanges = False,
    start_from: StartFrom = None,
    restart: Restart = False,
) -> None:
    """Train a model, and write it and its logs to output_dir. Run again, it resumes."""
    from treadle.config import load_config
    from treadle.runtime.torchrun_job import joined
    from treadle.system import imports

    flags = ["checkpoint.allow_changes=true"] if allow_changes else []
    overrides = [*(overrides or ()), *flags]
    with joined():
        load_config(config, overrides)  # Before torch is imported, which takes seconds.
        with imports.without_gc():
            from treadle import launch
        launch.train(config, overrides, start_from=start_from, restart=restart)
