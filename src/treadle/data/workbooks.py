"""The cells of an xlsx file's sheet, which `tables` makes into rows."""

import datetime
import itertools
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from treadle.config.data import DataConfig
from treadle.data import tables
from treadle.data.layouts import Row, normal
from treadle.errors import InputError, suggest, summary

log = logging.getLogger(__name__)

_REMEDY = "Open the file in a spreadsheet program and save it."


def read_workbook(path: Path, title: str | None, data: DataConfig) -> Iterator[tuple[int, Row]]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = _sheets(file, formulas=False)
            title = _only_table(path, sheets, data) if title is None else title
            if title not in sheets:
                raise InputError(f"{path}: there is no sheet `{title}`. {suggest(title, sheets)}")
            yield from _rows(sheets[title], _sheets(file, formulas=True)[title], str(path), data)
        except InputError:
            raise
        except Exception as error:  # The zip, the XML and openpyxl each have their own kinds.
            raise InputError(f"{path}: this is not an xlsx file that can be read. {summary(error)}") from None


def _sheets(file: IO[bytes], formulas: bool) -> dict[str, Any]:
    """openpyxl gives a sheet's formulas or their stored values, never both."""
    import openpyxl

    sheets = {it.title: it for it in openpyxl.load_workbook(file, read_only=True, data_only=not formulas).worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs record them wrongly, which would hide rows.
    return sheets


def _top(sheet: Any) -> list[tuple[Any, ...]]:
    return list(itertools.islice(sheet.values, tables.TOP))


def _only_table(path: Path, sheets: dict[str, Any], data: DataConfig) -> str:
    headers = {title: tables.find_header(_top(it), data) for title, it in sheets.items() if it.sheet_state == "visible"}
    titles = [title for title, (_, _, known) in headers.items() if known]
    if len(titles) > 1:
        raise InputError(f"{path}: the sheets {', '.join(titles)} all hold prompts. Name one: {path}:{titles[0]}")
    return max(headers, key=lambda title: headers[title][0])


def _rows(sheet: Any, formulas: Any, name: str, data: DataConfig) -> Iterator[tuple[int, Row]]:
    """A formula with no stored value is an error only where it would be read: not in a total or an unknown column."""
    top = _top(sheet) or [()]
    _, at, _ = tables.find_header(top, data)
    known = {column for column, title in enumerate(top[at], 1) if normal(str(title)) in tables.known_columns(data)}
    missing: dict[int, str] = {}  # By line, a cell's name.
    noted = set()

    def records() -> Iterator[tables.Record]:
        for line, (cells, uncomputed) in enumerate(_with_uncomputed(sheet, formulas), 1):
            for cell in uncomputed:
                if cell.column in known and line > at + 1:
                    missing.setdefault(line, cell.coordinate)
                    cells[cell.column - 1] = 0  # So that the row is not taken for a blank one.
                elif cell.column not in noted:
                    noted.add(cell.column)
                    log.warning(f"{name}: the formula in {cell.coordinate} has no stored value, so is empty. {_REMEDY}")
            yield line, list(map(_date_or_value, cells)) if line > at + 1 else cells

    for line, row in tables.read_records(records(), name, data, data.decimal == "comma"):
        if line in missing:
            raise InputError(f"{name}:{line}: the formula in cell {missing[line]} has no stored value. {_REMEDY}")
        yield line, row


def _with_uncomputed(sheet: Any, formulas: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each row's values, and its cells whose formula has no stored value. Without formulas, it is one pass."""
    stored = enumerate(sheet.rows)
    for index, cells in enumerate(formulas.rows):
        uncomputed = []
        if computed := [at for at, cell in enumerate(cells) if cell.data_type == "f"]:
            cells = next(row for at, row in stored if at == index)
            # A stored text that is empty has no value either, but it has a type.
            uncomputed = [cells[at] for at in computed if cells[at].value is None and cells[at].data_type == "n"]
        yield [cell.value for cell in cells], uncomputed


def _date_or_value(value: Any) -> Any:
    return value.date() if isinstance(value, datetime.datetime) and value.time() == datetime.time() else value
