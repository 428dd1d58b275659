"""`treadle audit`."""

import json
from typing import Annotated, Any

import typer

from treadle.cli.arguments import AsJson, ConfigFile, Overrides
from treadle.errors import InputError, printable

Sample = Annotated[int, typer.Option(metavar="N", min=0, help="Also load the model, and sample it on N prompts.")]
RowCount = Annotated[int, typer.Option(metavar="N", min=1, help="Rows to probe. Gold answers get 20 times as many.")]
Forms = Annotated[
    list[str] | None, typer.Option("--form", metavar="TEXT", help="A right reply, with {answer} in it. It can repeat.")
]


def audit(
    config: ConfigFile,
    overrides: Overrides = None,
    sample: Sample = 0,
    rows: RowCount = 50,
    forms: Forms = None,
    as_json: AsJson = False,
) -> None:
    """Test the rewards and the data, with no weights. It exits with 1 if it finds a fault."""
    from treadle.config import load_config

    loaded = load_config(config, overrides or ())  # Before torch is imported, which takes seconds.
    for form in forms or ():
        if "{answer}" not in form:
            raise InputError(f"--form is {form!r}, but needs {{answer}} where the gold answer goes.")
    from treadle.launch.audit import audit

    findings, sampled = audit(loaded, rows, forms or (), sample)
    if as_json:
        print(json.dumps({"findings": [it.as_json() for it in findings], **({"sample": sampled} if sampled else {})}))
    else:
        verdict = f"{len(findings)} finding{'s' * (len(findings) > 1)}." if findings else "No findings."
        print(printable("\n\n".join([*map(str, findings), *([_sampled(sampled)] if sampled else []), verdict])))
    if findings:
        raise typer.Exit(1)


def _sampled(it: dict[str, Any]) -> str:
    teaching = f"Of {it['prompts']} prompts, {it['teaching']:.0%} can teach: their samples differ in reward."
    ended = "The others take {median} tokens at the median, and 95% fit in {p95}. The longest has {longest}."
    lengths = ended.format(**it["length"]) if it["length"] else ""
    return f"{teaching}\n{it['truncated']:.0%} of samples are cut off. {lengths}"
