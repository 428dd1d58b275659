"""The rows of some sources. They are copied to a temporary file, so they take no memory and cannot change in a run."""

import bisect
import hashlib
import json
import logging
import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.config.data import DataConfig
from treadle.data.layouts import Row
from treadle.data.sources import HELD_OUT, TRAINING, Part, Source
from treadle.errors import InputError
from treadle.images import as_data_url
from treadle.system.files import MAX_DEPTH, is_unicode
from treadle.system.progress import counted

log = logging.getLogger(__name__)

_MARSHAL = 2  # The last version in which equal values always give equal bytes.
_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, default=lambda it: as_data_url(it) or str(it)
).encode


class Rows:
    def __init__(
        self, sources: Sequence[str], data: DataConfig, splits: tuple[str, ...] = (*TRAINING, *HELD_OUT)
    ) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._lines = array("q", [0]), array("q")
        self._files: list[tuple[int, str]] = []  # The first row of each, and its name.
        self._digest = hashlib.sha256()
        self.chosen = np.concatenate([self._add(Source.parse(source), data, splits) for source in sources])

    @property
    def widest(self) -> int:
        """The bytes of the longest row."""
        return int(np.diff(self._ends).max())

    @property
    def digest(self) -> bytes:
        return self._digest.digest()

    def place(self, index: int) -> tuple[str, int]:
        return self._file_of(index)[1], self._lines[index]

    def index_in_file(self, index: int) -> int:
        return index - self._file_of(index)[0]

    def _file_of(self, index: int) -> tuple[int, str]:
        return self._files[bisect.bisect(self._files, index, key=lambda file: file[0]) - 1]

    def read(self, index: int) -> Row:
        """`index` is one of `chosen`."""
        stored = os.pread(self._file.fileno(), self._ends[index + 1] - self._ends[index], self._ends[index])
        return as_json(marshal.loads(stored))

    def _add(self, source: Source, data: DataConfig, splits: tuple[str, ...]) -> NDArray[np.int64]:
        first = len(self._lines)
        try:
            for part in source.parts(data, splits):
                self._copy(part)
            self._file.flush()
        except OSError as error:
            raise InputError(f"The data cannot be copied to {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None
        if not len(indices := np.arange(first, len(self._lines))[source.window]):
            raise InputError(f"{source.place}: this file has no rows{' there' * (len(self._lines) > first)}.")
        if source.count is None:
            return indices
        repeats, rest = divmod(source.count, len(indices))
        sampled = np.sort(permutation(len(indices), data.seed, 0, 1)[:rest])
        return np.concatenate([np.tile(indices, repeats), indices[sampled]])

    def _copy(self, part: Part) -> None:
        self._files.append((len(self._lines), part[0]))
        end = self._ends[-1]
        for line, row in counted(part[1], "reading"):
            try:
                stored = marshal.dumps(row, _MARSHAL)  # Several times as fast as JSON.
            except ValueError:  # It holds a date or the like.
                stored = marshal.dumps(json.loads(_encode(row)), _MARSHAL)
            if row:
                self._digest.update(stored)
                self._ends.append(end := end + self._file.write(stored))
                self._lines.append(line)
            else:
                log.warning(f"{part[0]}:{line}: this row is empty, and is left out.")


def as_json(row: Row) -> Row:
    """A copy that holds only what JSON can."""
    try:
        text = _encode(row)
        too_deep = text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(row)  # Counting is much quicker.
    except RecursionError:
        too_deep = True
    if too_deep:
        raise InputError(f"this row is nested too deeply. The limit is {MAX_DEPTH}.")
    if not is_unicode(text):
        raise InputError("this row holds half of a Unicode surrogate pair.")
    return json.loads(text)


def permutation(size: int, *key: int) -> NDArray[np.int64]:
    # Only a bit generator's raw stream is promised to be the same in every release of NumPy.
    return np.argsort(np.random.PCG64(key).random_raw(size), kind="stable")


def _is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = (it for outer in level for it in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [it for it in inner if isinstance(it, dict | list)]):
            return False
    return True
