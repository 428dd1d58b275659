"""`treadle serve`."""

from typing import Annotated

import typer

from treadle.cli.arguments import Overrides


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", help="A model, a run, RUN@STEP or an adapter.")],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(metavar="N", help="0 picks one.")] = 8000,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and print the base URL when it is ready."""
    from treadle.runtime.torchrun_job import joined

    with joined():
        from treadle.launch import serving

        serving.serve(model, [f"gateway.port={port}", *(overrides or ())])
