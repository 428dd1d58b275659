"""`treadle init`."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli import questions
from treadle.errors import InputError, printable


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")] = Path()) -> None:
    """Write a starter project: a config, a reward and data that train in a minute or two on a CPU."""
    from treadle.config.serialize import json_schema

    starter = files("treadle.cli") / "starter"
    folder = folder.expanduser()
    texts = {name: (starter / name).read_text() for name in ("config.yaml", "rewards.py")}
    texts |= questions.data_files() | {"treadle.schema.json": json.dumps(json_schema(), indent=1) + "\n"}
    try:
        if taken := [name for name in texts if (folder / name).exists() or (folder / name).is_symlink()]:
            raise InputError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
    print(printable(f"Wrote {', '.join(texts)}. Now:\n  cd {shlex.quote(str(folder))}\n  treadle train config.yaml"))
