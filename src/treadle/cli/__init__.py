"""The `treadle` command. It exits with 0 when done, 2 when the user's input is wrong, and 1 when the run failed."""

import sys

import typer

from treadle.cli import (
    audit,
    compare,
    convert,
    data,
    doctor,
    evaluate,
    explain,
    export,
    init,
    plan,
    report,
    schema,
    score,
    serve,
    status,
    sweep,
    train,
)
from treadle.errors import InputError, RunError, printable

app = typer.Typer(
    help="Post-train language models by reinforcement learning.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (doctor.doctor, init.init, data.data, score.score, audit.audit, plan.plan):
    app.command()(command)
for running in (train.train, sweep.sweep, status.status, explain.explain, report.report, compare.compare):
    app.command()(running)
app.command("eval")(evaluate.evaluate)
for other in (export.export, serve.serve, convert.convert, schema.schema):
    app.command()(other)


def main() -> None:
    try:
        app(prog_name="treadle")
    except (InputError, RunError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
