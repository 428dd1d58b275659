"""The cells of an xlsx file's sheet, which `tables` makes into rows."""

import logging
import warnings
from pathlib import Path
from typing import IO, Any

from treadle.config.data import DataConfig
from treadle.data import legacy, tables
from treadle.data.layouts import normal
from treadle.errors import InputError, suggest, summary

log = logging.getLogger(__name__)

_REMEDY = "Open the file in a spreadsheet program and save it."


def read_workbook(path: Path, title: str | None, data: DataConfig) -> tables.NumberedRows:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = _sheets(file, formulas=False)
            title = _only_table(path, sheets, data) if title is None else title
            if title not in sheets:
                raise InputError(f"{path}: there is no sheet `{title}`. {suggest(title, sheets)}")
            cells = sheets[title].values
            at = legacy.header(cells, data)[1] if data.legacy else tables.find_header(cells, data).at
            records = _records(sheets[title], _sheets(file, formulas=True)[title], at, path, data)
            yield from tables.read_records(records, at, str(path), data)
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


def _only_table(path: Path, sheets: dict[str, Any], data: DataConfig) -> str:
    visible = [title for title in sheets if sheets[title].sheet_state == "visible"]
    titles = [title for title in visible if tables.find_header(sheets[title].values, data).known]
    if len(titles) > 1:
        raise InputError(f"{path}: the sheets {', '.join(titles)} all hold prompts. Name one: {path}:{titles[0]}")
    return (titles or visible)[0]


def _records(sheet: Any, formulas: Any, at: int, path: Path, data: DataConfig) -> tables.Records:
    """A formula with no stored value is an error in a known column, apart from a total, and elsewhere gets a note."""
    known = tables.KNOWN | tables.main_columns(data)
    header: list[str] = []
    needed: set[int] = set()
    for line, (cells, sources) in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
        values = [cell.value for cell in cells]
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":  # Empty text has a type.
                if cell.column in needed and not tables.is_total(header, values, data):
                    raise InputError(f"{path}:{line}: the formula in {cell.coordinate} has no stored value. {_REMEDY}")
                log.warning(f"{path}: column {cell.column_letter} has formulas with no stored value. {_REMEDY}")
        if line == at + 1:
            header = list(map(str, values))
            needed = {column for column, title in enumerate(header, 1) if normal(title) in known}
        yield line, values
