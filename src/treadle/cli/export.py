"""`treadle export`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle.errors import InputError


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL, RUN@STEP, or a checkpoint's.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write. It must be new or empty.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="Which checkpoint. The default is the newest.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Of a LoRA run: the adapter alone, for peft.")] = False,
    best: Annotated[bool, typer.Option("--best", help="The checkpoint that did best in evaluation.")] = False,
    dtype: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of the weights.")] = "fp32",
    storage: Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="The run's checkpoint.storage.")] = None,
) -> None:
    """Write a Hugging Face folder from a checkpoint."""
    from treadle.checkpoint.plugin import find_storage
    from treadle.launch import export
    from treadle.launch.references import RunReference
    from treadle.launch.stores import as_folder, reaching
    from treadle.runs.display import Display

    if best and step is not None:
        raise InputError("--best and --step each choose the checkpoint. Keep one.")
    with reaching(), as_folder(run) as name, closing(Display()) as display:
        folder = Path(name).expanduser()
        if not folder.exists() and (named := RunReference.parse(name)).step is not None:
            if best or step is not None:
                raise InputError(f"{run} already chooses the checkpoint. Leave --best and --step out.")
            folder, step = named.path, named.step
        display.phase("export")
        step = export.best_step(folder) if best else step
        step = export.export(folder, step, to.expanduser(), adapter, dtype, find_storage(storage, folder))
        display.say(f"The {'adapter' if adapter else 'model'} of step {step} is in {to}", "bold")
