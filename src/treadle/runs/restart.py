"""`--restart`: all that a run's folder holds goes to a new one beside it. The folder itself stays, with its lock."""

import fnmatch
import itertools
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from treadle.errors import InputError
from treadle.runs.folder import LOCK, WRITTEN, RunFolder
from treadle.runs.pinned import PINNED, PinnedInputs


def set_aside(folder: RunFolder, pins: PinnedInputs, named: Collection[str]) -> Path | None:
    """Returns where to, unless there was no run. What the `named` paths lead to stays, since the new run reads it."""
    here = folder.path.resolve()
    if not (here / "run.json").exists():
        return None
    entries = sorted(it for it in here.iterdir() if it.name not in (LOCK, PINNED, "lost+found"))
    read = _read_among(entries, named, {here, folder.path})
    if clashes := [it for it in read if it.name in WRITTEN]:
        raise InputError(f"--restart: the config reads {clashes[0]}, which the new run would write. Copy it elsewhere.")
    if any(it.suffix == ".py" for it in read):  # It may import those beside it.
        read += [it for it in entries if it.suffix == ".py" or (it / "__init__.py").exists()]
    names = (here.with_name(f"{here.name}.old-{number}") for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    try:
        aside.mkdir()
        # run.json goes first, so that a folder that is half moved is never taken for a run to resume.
        for entry in sorted(set(entries) - set(read), key=lambda entry: entry.name != "run.json"):
            shutil.move(entry, aside)
        pins.set_aside(aside)
    except OSError as error:
        raise InputError(f"--restart: {here} cannot be moved to {aside}, and nothing is deleted: {error}.") from None
    return aside


def _read_among(entries: list[Path], named: Collection[str], folders: set[Path]) -> list[Path]:
    """A name may be a pattern, or go on after its file, as in `rewards.py:check` and `train.jsonl#100`."""
    texts = [os.path.expanduser(text) for text in named if "\0" not in text]  # noqa: PTH111
    paths = {Path(absolute(text)) for text in texts for absolute in (os.path.abspath, os.path.realpath)}
    firsts = {path.relative_to(it).parts[0] for path in paths for it in folders if it in path.parents}
    patterns = {re.split(r"[:#]|@\[", first)[0] for first in firsts}
    return [it for it in entries if it.name in firsts or any(fnmatch.fnmatch(it.name, each) for each in patterns)]
