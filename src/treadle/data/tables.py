"""Rows from CSV, TSV and Excel files, as spreadsheets and people save them."""

import ast
import csv
import datetime
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from treadle.config.data import DataConfig
from treadle.data import layouts
from treadle.data.layouts import Row, normal
from treadle.errors import InputError, suggest, summary
from treadle.system.files import MAX_ROW

log = logging.getLogger(__name__)

Record = tuple[int, Sequence[Any]]  # A line's number and its cells.
_TOP = 50  # The header is among this many first lines.
_SEPARATORS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FOOTER = re.compile(r"```|(grand |sub)?totals?:?", re.IGNORECASE)
_BROKEN_FORMULA = re.compile(r"#(N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|DIV/0!)")


def read_delimited(file: IO[str], name: str, data: DataConfig) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_ROW)
    top = list(itertools.islice(_lines(file, name), _TOP))
    separators = "\t,;|" if ".tsv" in name.lower() else _SEPARATORS
    fits = {mark: _header(list(enumerate(csv.reader(top, delimiter=mark), 1)), data)[0] for mark in separators}
    separator = max(fits, key=fits.__getitem__)
    if name.lower().endswith(".txt") and not fits[separator][0]:
        file.seek(0)
        return ((n, {"prompt": line.strip()}) for n, line in enumerate(_lines(file, name), 1) if line.strip())
    quoting = True
    if separator == "\t":  # Many programs write these with no quoting, so that a quotation mark is just text.
        try:
            quoting = all(_records(file, name, separator, True))
        except InputError:
            quoting = False
    commas = data.decimal == "comma" or (data.decimal == "auto" and separator == ";")
    return _rows(_records(file, name, separator, quoting), name, data, commas)


def read_workbook(path: Path, sheet: str | None, data: DataConfig) -> Iterator[tuple[int, Row]]:
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = {it.title: it for it in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets}
            for it in sheets.values():
                it.reset_dimensions()  # Some programs record them wrongly, which would hide rows.
            if sheet is None:
                visible = {title: it for title, it in sheets.items() if it.sheet_state == "visible"}
                fits = {
                    title: _header(list(itertools.islice(_cells(it), _TOP)), data)[0] for title, it in visible.items()
                }
                sheet, *others = [title for title in fits if fits[title][0]] or [max(fits, key=fits.__getitem__)]
                if others:
                    raise InputError(
                        f"{path}: the sheets {', '.join([sheet, *others])} all hold prompts. Name one: {path}:{sheet}"
                    )
            if sheet not in sheets:
                raise InputError(f"{path}: there is no sheet `{sheet}`. {suggest(sheet, sheets)}")
            yield from _rows(_cells(sheets[sheet]), str(path), data, data.decimal == "comma")
        except InputError:
            raise
        except Exception as error:  # The zip, the XML and openpyxl each have their own kinds.
            raise InputError(f"{path}: this is not an xlsx file that can be read. {summary(error)}") from None


def _cells(sheet: Any) -> Iterator[Record]:
    return enumerate(sheet.iter_rows(values_only=True), 1)


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise InputError(f"{name}:{number}: this row is longer than the limit of {MAX_ROW:,} characters.")
        yield line.strip("\ufeff\x1a")


def _records(file: IO[str], name: str, separator: str, quoting: bool) -> Iterator[Record]:
    file.seek(0)
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line for line in _lines(file, name)),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}:{line}: this row's quotation marks do not pair up ({error}). Write one inside a cell as two."
        ) from None


def _header(top: Sequence[Record], data: DataConfig) -> tuple[tuple[int, int], int]:
    """The best candidate for the header: its fit (known names, then width) and its index. Titles may be above it."""
    named = {normal(name) for _, name in data.columns if name}
    known = {*layouts.PROMPT, *layouts.ANSWER, *layouts.RESPONSE, *layouts.SYSTEM, *named}
    names = [{normal(str(cell)) for cell in cells if cell} - {""} for _, cells in top]
    hits = [len(row & known) for row in names]
    fits = [(hit, len(row) if hit or not any(hits) else 0) for hit, row in zip(hits, names, strict=True)]
    if not any(hits):  # Then a row that is too wide must not be taken for it.
        at = next((at for at, row in enumerate(names) if len(row) > 1), 0)
        return (fits[at] if fits else (0, 0)), at
    return max(fits), fits.index(max(fits))


def _rows(records: Iterable[Record], name: str, data: DataConfig, commas: bool) -> Iterator[tuple[int, Row]]:
    records = iter(records)
    if not (top := list(itertools.islice(records, _TOP))):
        return
    _, at = _header(top, data)
    line, cells = top[at]
    header = ["" if cell is None else str(cell).strip() for cell in cells]
    kinds = [normal(title) for title in header]
    if twice := next((kind for kind in kinds if kind and kinds.count(kind) > 1), None):
        raise InputError(f"{name}:{line}: two columns are called `{twice}`. Rename one.")
    answers = {normal(data.columns.answer)} if data.columns.answer else {*layouts.ANSWER, *layouts.RESPONSE}
    after_gap = False
    for line, cells in itertools.chain(top[at + 1 :], records):
        cells = [_value(cell) for cell in cells]
        filled = len(cells) - cells.count(None)
        if filled and any(cell is not None for cell in cells[len(header) :]):
            raise InputError(
                f"{name}:{line}: this row has {len(cells)} cells, and the header has {len(header)}. "
                "Put quotation marks around a cell that holds the separator."
            )
        lone = filled == 1 and sum(map(bool, header)) > 1 and (after_gap or str(cells[0]).startswith("#"))
        if lone or (filled and _FOOTER.fullmatch(str(cells[0]))):
            log.warning(f"{name}:{line}: this row is taken for a remark or a total, and left out.")
        elif filled and [cell or "" for cell in cells] != header:  # Files joined end to end repeat it.
            row = {}
            for title, kind, cell in itertools.zip_longest(header, kinds, cells):
                if isinstance(cell, str) and kind in layouts.NESTED:
                    cell = _nested(cell)
                elif isinstance(cell, str) and kind in answers:
                    cell = _answer(cell, f"{name}:{line}", commas, data.decimal == "auto")
                if title:
                    row[title] = cell
            yield line, row
        after_gap = not filled


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        cell = cell.replace("_x000D_\n", "\n")  # How xlsx spells a carriage return.
        cell = cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # Keeps Excel from parsing it.
        return (cell if "\n" in cell else cell.strip()) or None
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date()
    return cell


def _nested(cell: str) -> Any:
    if re.match(r"""\[\s*[\[{]|\{\s*["']|\[]$""", cell):
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):  # NumPy has no commas.
            try:
                return json.loads(json.dumps(parse(cell)))  # Python has sets, and keys that are not text.
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def _answer(cell: str, place: str, commas: bool, guessed: bool) -> str:
    if _BROKEN_FORMULA.fullmatch(cell):
        raise InputError(f"{place}: the answer is {cell}, which is a formula's error.")
    if not (commas and _DECIMAL_COMMA.fullmatch(cell)):
        return cell
    if guessed and _THOUSANDS.fullmatch(cell):
        raise InputError(f"{place}: the answer {cell} could be in thousands or have decimals. Set data.decimal.")
    if guessed:
        log.warning("In a file with semicolons, an answer such as 3,5 is read as 3.5. data.decimal=point keeps it.")
    return cell.replace(".", "").replace(",", ".")
