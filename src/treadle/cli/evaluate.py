"""`treadle eval`."""

from pathlib import Path
from typing import Annotated

import typer

import treadle
from treadle.cli.arguments import AsJson, ConfigFile, Overrides
from treadle.errors import printable

To = Annotated[Path | None, typer.Option(metavar="FILE", help="Write every sample there, with its row, as JSON lines.")]


def evaluate(config: ConfigFile, overrides: Overrides = None, to: To = None, as_json: AsJson = False) -> None:
    """Score a model on data.eval. For a trained one, add model=RUN. To keep the samples, add --to FILE."""
    from treadle.config import load_config
    from treadle.runs.display import eval_summary
    from treadle.runs.logs import to_json
    from treadle.runtime.torchrun_job import joined

    with joined():
        loaded = load_config(config, overrides or (), trains=False)  # Before torch is imported, which takes seconds.
        lines = treadle.evaluate(config, overrides or (), to=to)
    from treadle.launch.evaluation import sampled_with

    labels = sampled_with(loaded)
    settings = ", ".join(f"{key} {value}" for key, value in labels["sampling"].items() if value not in (None, []))
    for line in lines:
        print(to_json(line | labels) if as_json else printable(eval_summary(line)))
    if not as_json:
        print(printable(f"Model {labels['model']}, with {settings}."))
