"""Rows from Parquet and Arrow, whose columns have one type for all rows."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from treadle.data.layouts import OTHER_MEDIA, Row, normal
from treadle.errors import InputError, summary

_PADDED = ("tools", "tool_calls")  # Inside these, a null would show in the prompt.


def read_arrow(path: Path, start: bytes, legacy: bool) -> Iterator[tuple[int, Row]]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        if start.startswith(b"PAR1"):
            batches = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
        else:
            reader = ipc.open_file if start.startswith(b"ARROW1") else ipc.open_stream
            batches = reader(pyarrow.memory_map(str(path))).read_all().to_batches(1024)
        yield from rows_of(batches, legacy)
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: this file is damaged or cut short. {summary(error)}") from None


def rows_of(batches: Iterable[Any], legacy: bool) -> Iterator[tuple[int, Row]]:
    """From Arrow's batches. Audio and video are only marked as there, so that they are refused without a copy."""
    number = 0
    for batch in batches:
        media = [name for name in batch.schema.names if normal(name) in OTHER_MEDIA]
        altered = [] if legacy else [field for field in batch.schema if _is_altered(field)]
        for row in batch.to_pylist():
            for field in altered:
                row[field.name] = _as_written(row[field.name], field.type, normal(field.name) in _PADDED)
            number += 1
            yield number, row | {name: bool(row[name]) for name in media} if media else row


def _is_altered(field: Any) -> bool:
    inner = (field.type.field(index) for index in range(field.type.num_fields))
    return _is_json(field.type) or normal(field.name) in _PADDED or any(map(_is_altered, inner))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_written(value: Any, kind: Any, padded: bool) -> Any:
    """Decodes JSON and, where `padded`, drops the keys that Arrow gave an object because other rows have them."""
    if isinstance(value, str) and _is_json(kind):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, padded) for item in value]
    if not isinstance(value, dict):
        return value
    # A default that is null wherever it stands was written so, as pydantic does for an optional argument.
    return {
        field.name: _as_written(value[field.name], field.type, padded or field.name in _PADDED)
        for field in kind
        if not padded or value[field.name] is not None or (field.name, str(field.type)) == ("default", "null")
    }
