"""The rows of one file. Its first bytes say what it is, since names often lie."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from treadle.config.data import DataConfig
from treadle.data.columns import MEDIA, Row, normal
from treadle.data.objects import read_objects
from treadle.data.tables import read_delimited, read_workbook
from treadle.errors import InputError, summary
from treadle.system.text import open_bytes, open_text

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "this is an old or an encrypted Excel file. Save it as xlsx, with no password.",
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def read_file(path: Path, data: DataConfig, sheet: str | None = None) -> Iterator[tuple[int, Row]]:
    """Each row with its line or, where a file has no lines, its number."""
    with open_bytes(path) as raw:
        start = raw.read(32)
    if problem := next((problem for mark, problem in _REFUSED.items() if start.startswith(mark)), None):
        raise InputError(f"{path}: {problem}")
    if start.startswith(b"PK\x03\x04"):
        yield from read_workbook(path, sheet, data)
    elif sheet is not None:
        raise InputError(f"{path}: `:{sheet}` names a sheet, but this is no xlsx file.")
    elif start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        yield from _read_arrow(path, start)
    else:
        with open_text(path, data.encoding, ", or set data.encoding") as file:
            kinds = {suffix.lower() for suffix in path.suffixes}
            opening = file.read(4096).lstrip()[:1]
            file.seek(0)
            if kinds & {".json", ".jsonl", ".ndjson"} or opening == "{" or (opening == "[" and ".csv" not in kinds):
                yield from read_objects(file, str(path))
            else:
                yield from read_delimited(file, str(path), data)


def _read_arrow(path: Path, start: bytes) -> Iterator[tuple[int, Row]]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        if start.startswith(b"PAR1"):
            batches = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
        else:
            reader = ipc.open_file if start.startswith(b"ARROW1") else ipc.open_stream
            batches = reader(pyarrow.memory_map(str(path))).read_all().to_batches(1024)
        yield from rows_of(batches)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: this file is damaged or cut short. {summary(error)}") from None


def rows_of(batches: Iterable[Any]) -> Iterator[tuple[int, Row]]:
    """From Arrow's batches. Images and the like are only marked as there, so that they are refused without a copy."""
    number = 0
    for batch in batches:
        media = [name for name in batch.schema.names if normal(name) in MEDIA]
        for number, row in enumerate(batch.to_pylist(), number + 1):  # noqa: B020
            yield number, row | {name: bool(row[name]) for name in media} if media else row
