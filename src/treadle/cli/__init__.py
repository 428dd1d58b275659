"""The `treadle` command. It exits with 0 when done, 2 when the user's input is wrong, and 1 when the run failed."""

import sys

import typer

from treadle.cli.evaluate import evaluate
from treadle.cli.export import export
from treadle.cli.serve import serve
from treadle.cli.status import status
from treadle.cli.train import train
from treadle.errors import InputError, RunError, printable

app = typer.Typer(
    help="Post-train language models by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train)
app.command("eval")(evaluate)
app.command("export")(export)
app.command("serve")(serve)
app.command("status")(status)


def main() -> None:
    try:
        app(prog_name="treadle")
    except (InputError, RunError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
