"""Checkpoints at a URL. Nothing can be renamed there, so a folder is a checkpoint for as long as it has its manifest.

Each attempt at a save has a folder of its own, so a late write of one that was given up cannot touch another.
"""

import contextlib
import re
import secrets
from collections.abc import Container, Iterator
from dataclasses import dataclass

from treadle.checkpoint.store import NAME, BaseStore
from treadle.system.urls import Url

CORRUPT = "corrupt.json"  # The manifest of one that has been set aside.


@dataclass(frozen=True)
class _Attempt:
    step: int
    folder: Url
    whole: bool


class RemoteStore(BaseStore):
    def __init__(self, run: Url) -> None:
        self._folder = run / "checkpoints"

    def steps(self) -> list[int]:
        return sorted({it.step for it in self._attempts() if it.whole})

    def path(self, step: int) -> Url:
        whole = (it.folder for it in self._attempts() if it.whole and it.step == step)
        return next(whole, self._folder / f"step-{step:06}")

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Url]:
        folder = self._folder / f"step-{step:06}-{secrets.token_hex(4)}"
        try:
            yield folder
        except Exception:
            with contextlib.suppress(OSError):  # A later save removes it then.
                _remove(folder)
            raise

    def tidy(self, step: int) -> None:
        for attempt in self._attempts():
            if not attempt.whole:
                _remove(attempt.folder)
            elif attempt.step > step:
                (attempt.folder / CORRUPT).write_bytes((attempt.folder / NAME).read_bytes())
                (attempt.folder / NAME).remove()

    def keep_only(self, steps: Container[int]) -> None:
        for attempt in self._attempts():
            if not attempt.whole or attempt.step not in steps:
                _remove(attempt.folder)

    def _attempts(self) -> list[_Attempt]:
        attempts = []
        for name in sorted(self._folder.entries()):
            if found := re.fullmatch(r"step-(\d{6,})(-[0-9a-f]{8})?", name):
                files = (self._folder / name).entries()
                if CORRUPT not in files:
                    attempts.append(_Attempt(int(found[1]), self._folder / name, NAME in files))
        return attempts


def _remove(folder: Url) -> None:
    (folder / NAME).remove()
    folder.remove()
