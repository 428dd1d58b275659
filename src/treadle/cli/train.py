"""`treadle train`."""

from typing import Annotated

import typer

from treadle.cli.arguments import ConfigFile, Overrides
from treadle.system import imports

AllowChanges = Annotated[bool, typer.Option("--allow-changes", help="Resume although settings or data have changed.")]


def train(config: ConfigFile, overrides: Overrides = None, allow_changes: AllowChanges = False) -> None:
    """Train a model, and write it and its logs to output_dir. Run again, it resumes."""
    from treadle.config import load_config

    flags = ["checkpoint.allow_changes=true"] if allow_changes else []
    checked = load_config(config, [*(overrides or ()), *flags])  # Before torch is imported, which takes seconds.
    with imports.without_gc():
        from treadle import launch
    launch.train(checked)
