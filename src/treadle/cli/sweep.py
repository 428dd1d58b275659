"""`treadle sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import treadle
from treadle.cli.arguments import AsJson, ConfigFile, Overrides
from treadle.cli.compare import show_comparison
from treadle.errors import InputError, RunError, printable

Grid = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,...", help="A key and its values. It can repeat.")]
Seeds = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=1000, help="Run each setting under N seeds, from `seed` up.")
]


def sweep(
    config: ConfigFile, overrides: Overrides = None, grid: Grid = None, seeds: Seeds = None, as_json: AsJson = False
) -> None:
    """Train every combination in a folder of output_dir, and compare them. Run again, it resumes."""
    from treadle.config import load_config
    from treadle.config.grid import grid_of

    fixed = overrides or []
    base = load_config(config, fixed, trains=False)
    parent = base.output_dir if "output_dir" in base.model_fields_set else f"runs/{config.stem}"
    if (Path(parent).expanduser() / "run.json").exists():
        raise InputError(f"output_dir: {parent} holds a run. Give the sweep a folder of its own, with output_dir=...")
    by_seed = [f"seed={','.join(str(base.seed + at) for at in range(seeds))}"] if seeds else []
    runs = {}
    for name, point in grid_of([*(grid or ()), *by_seed]).items():  # Each is checked before the first starts.
        folder = f"{parent.rstrip('/')}/{name}"
        store = [f"checkpoint.to={url.rstrip('/')}/{name}"] if (url := base.checkpoint.to) else []
        runs[folder] = [*fixed, *store, *point, f"output_dir={folder}"]
        if not load_config(config, runs[folder]).data.eval_sets:
            raise InputError("A sweep compares its runs on held-out prompts. Set data.eval or data.holdout.")
    failed = []
    for number, (folder, own) in enumerate(runs.items(), 1):
        print(printable(f"Run {number} of {len(runs)}: {folder}"), file=sys.stderr)
        try:
            treadle.train(config, own)
        except RunError as error:  # A setting that diverges is a result too.
            print(printable(f"Error: {error}"), file=sys.stderr)
            failed.append(folder)
    if len(finished := [folder for folder in runs if folder not in failed]) > 1:
        show_comparison(finished, as_json)
    if failed:
        raise RunError(f"{len(failed)} of {len(runs)} runs failed, and are left out: {', '.join(failed)}")
