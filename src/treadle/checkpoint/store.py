"""A run's `checkpoints/` folder. Checkpoints appear and disappear by atomic renames, so each one there is complete."""

import contextlib
import itertools
import logging
import re
import secrets
import shutil
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import TypeVar

from treadle.checkpoint.manifest import Checkpoint, Corrupt, open_checkpoint
from treadle.errors import InputError
from treadle.system.files import flush

log = logging.getLogger(__name__)

T = TypeVar("T")


class CheckpointStore:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self, use: Callable[[Checkpoint], T]) -> T | None:
        """`use` the newest checkpoint that neither it nor the manifest finds corrupt. None if there are none at all."""
        problems = []
        for path in map(self.path, reversed(self.steps())):
            try:
                used = use(open_checkpoint(path))
            except Corrupt as problem:
                problems.append(f"The checkpoint {path} is corrupt: {problem}.")
                continue
            for text in problems:
                log.warning(f"{text} An earlier one is used.", extra={"event": "corrupt_checkpoint"})
            return used
        if problems:
            raise InputError(" ".join([*problems, "No earlier one is left. To start over, choose another output_dir."]))
        return None

    def tidy(self, step: int) -> None:
        """Prepare to resume from `step`: rename later checkpoints, which are corrupt, and delete unfinished ones."""
        for path in (self.path(later) for later in self.steps() if later > step):
            names = (path.with_name(f"corrupt-{number}-{path.name}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        for draft in self._folder.glob(".draft-*"):
            shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """A temporary folder, which becomes the step's checkpoint unless the block raises."""
        draft = self._draft()
        try:
            draft.mkdir(parents=True)
            yield draft
            draft.rename(self.path(step))
            flush(self._folder, self._folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def keep_only(self, steps: Container[int]) -> None:
        for step in self.steps():
            if step not in steps:
                shutil.rmtree(self.path(step).rename(self._draft()), ignore_errors=True)

    def _draft(self) -> Path:
        return self._folder / f".draft-{secrets.token_hex(8)}"
