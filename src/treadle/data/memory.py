"""Rows from a list, a `datasets.Dataset` or a DataFrame, written as a file that is then read like any other."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.data.arrow import rows_of
from treadle.errors import InputError
from treadle.images import as_data_url
from treadle.system.progress import counted


def write_rows(table: Any, key: str, path: Path) -> None:
    """A row a line, so a line's number is the row's."""
    number = 0
    with path.open("w") as file:
        for number, row in enumerate(counted(_rows(table, key), "storing"), 1):
            if not isinstance(row, Mapping):
                raise InputError(f"{key}: row {number} is a {type(row).__name__}, but each row is a dict.")
            try:
                file.write(json.dumps(row, default=_plain) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{key}: row {number} cannot be stored as JSON: {error}.") from None
    if not number:
        raise InputError(f"{key} has no rows.")


def _rows(table: Any, key: str) -> Iterable[Any]:
    if isinstance(table, list | tuple):
        return table
    if not hasattr(table, "__len__"):
        raise InputError(f"{key} is a stream, which a run could not resume. Give list(stream.take(N)).")
    if hasattr(type(table), "features"):
        if table.format["type"] == "custom":  # Its transform makes the rows.
            return table
        return (row for _, row in rows_of(table.with_format("arrow").iter(1024), legacy=False))
    if hasattr(table, "to_dicts"):  # Polars.
        return table.to_dicts()
    if not hasattr(table, "columns"):
        raise InputError(f"{key} is a {type(table).__name__}, but should be a list of rows, a Dataset or a DataFrame.")
    if len(twice := table.columns[table.columns.duplicated()]):
        raise InputError(f"{key} has more than one column called `{twice[0]}`.")
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if url := as_data_url(value):
        return url
    if not any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):  # A date or a path has a text of its own.
        raise TypeError(f"it holds a {type(value).__name__}")
    return str(value)
