"""`treadle convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.arguments import Overrides
from treadle.errors import InputError, printable

_DIFFERENCES = """
Whatever the keys say:
- A step is one rollout with its updates. The learning rate changes once a step, and an epoch is rounded up to steps.
- A prompt that is too long is left out, never cut, and LoRA has no dropout.
- Hub ids are Hugging Face's, not ModelScope's."""


def convert(
    file: Annotated[Path, typer.Argument(metavar="SWIFT_YAML", help="A config of ms-swift's.")],
    overrides: Overrides = None,
) -> None:
    """Print an ms-swift config as Treadle's, and on stderr what became of each key."""
    from treadle.config.reading import load_with_account
    from treadle.config.serialize import as_yaml

    config, account = load_with_account(file, overrides or ())
    if not account:
        raise InputError(f"{file} has no rlhf_type or dataset, so it is not a config of ms-swift's.")
    width = max(len(entry.key) for entry in account)
    lines = [f"{entry.key:<{width}}  {entry.verdict:<11}  {entry.detail}" for entry in account]
    print(printable("\n".join([*lines, _DIFFERENCES])), file=sys.stderr)
    print(as_yaml(config), end="")
