"""Rows from tables, as spreadsheets and people save them."""

import ast
import contextlib
import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import IO, Any, NamedTuple

from treadle.compat.regex import possessive
from treadle.config.data import DataConfig
from treadle.data import legacy
from treadle.data.layouts import ANSWER, NESTED, PROMPT, RESPONSE, SYSTEM, Row, normal
from treadle.errors import InputError
from treadle.system.files import MAX_ROW, lines_of

log = logging.getLogger(__name__)

Records = Iterator[tuple[int, Sequence[Any]]]  # Each line's number and its cells.
NumberedRows = Iterator[tuple[int, Row]]
KNOWN = {*PROMPT, *ANSWER, *RESPONSE, *SYSTEM}
_TOP = 50  # The header is among this many first lines.
_MOST_MISSING = 1000  # A row's missing cells are stored too, so a small file could fill the disk.
# Several words before its first comma, a stop after its last, or a comma inside brackets.
_SENTENCE = r"^[^ ,]+ [^,]+, |, [^,]*[.?!]$|\([^,()]*,"
_AS_TEXT = re.compile(r'^="(.*)"\Z', re.DOTALL)  # Keeps Excel from parsing a cell.
_QUOTED = r"""((['"])""" + possessive(r"\\.|(?!\2).") + r"\2?)\s*,?"


class Header(NamedTuple):
    plausible: bool
    at: int
    cells: int
    names: int
    known: int  # How many of the names are in `KNOWN` or `main_columns`.


def main_columns(data: DataConfig) -> set[str]:
    """A table is of no use without one of these: a prompt to train on, or a completion to score."""
    return {*PROMPT, "completion", *(normal(name) for _, name in data.columns if name)}


def find_header(rows: Iterable[Sequence[Any]], data: DataConfig) -> Header:
    """The first row that names a main column. A title gives way to a later row with more names, and as many known."""
    top = []
    for at, cells in enumerate(itertools.islice(rows, _TOP)):
        texts = [cell for cell in cells if isinstance(cell, str) and not cell.isdigit()]
        names = {normal(text.strip(' "')) for text in texts} - {""}
        main = names & main_columns(data)
        plausible = bool(main) and not re.search(_SENTENCE, ",".join(texts))
        top.append(Header(plausible, at, len(cells), len(names), len(main | (names & KNOWN))))
    if candidates := [row for row in top if row.plausible]:
        return max((row for row in candidates if row.known >= candidates[0].known), key=lambda row: row.names)
    return next((row for row in top if row.names > 1), Header(False, 0, 0, 0, 0))


def _layout(top: Sequence[str], name: str, data: DataConfig) -> tuple[str, int] | None:
    """The separator and the header's index, or None for a prompt a line."""
    headers = {mark: find_header(csv.reader(top, delimiter=mark), data) for mark in ",;\t|"}
    fits = {mark: (it.plausible, it.cells > 1, -it.at, it.known) for mark, it in headers.items()}
    separator = max(fits, key=fits.__getitem__)
    plausible, at, cells, *_ = headers[separator]
    is_in_a_list = cells == 1 and at > 1 and all(map(str.strip, top[at - 2 : at]))
    if name.lower().endswith((".txt", ".txt.gz")) and (is_in_a_list or not plausible):
        if plausible:
            log.warning(f"{name}:{at + 1}: this line is read as a prompt. If it is a header, name the file .csv.")
        return None
    if plausible and cells == 1:  # One column has no separator, and nobody types \x1f.
        separator = "\t" if ".tsv" in name.lower() else "\x1f"
    return separator, at


def read_delimited(file: IO[str], name: str, data: DataConfig) -> NumberedRows:
    csv.field_size_limit(MAX_ROW)
    top = list(itertools.islice(lines_of(file, name), _TOP))
    lines = enumerate(lines_of(file, name), 1)
    if not (layout := (legacy.layout if data.legacy else _layout)(top, name, data)):
        return ((n, {"prompt": line.strip()}) for n, line in lines if line.strip())
    separator, at = layout
    if separator == "|" and re.match(r"[|: ]*-[-|: ]*\n", "".join(top[at + 1 :])) and not data.legacy:  # Markdown.
        cells = ((n, re.split(r"(?<!\\)\|", line.strip())) for n, line in lines if n != at + 2)
        return read_records(((n, [it.replace("\\|", "|") for it in row]) for n, row in cells), at, name, data)
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":  # Many programs write these with no quoting, so that a quotation mark is just text.
        try:
            all(_records(file, name, separator, quoting))
        except InputError:
            quoting = csv.QUOTE_NONE
    return read_records(_records(file, name, separator, quoting), at, name, data, separator == ";")


def _records(file: IO[str], name: str, separator: str, quoting: Any) -> Records:
    quotes = 0  # In the row so far.

    def trimmed(line: str) -> str:
        """Without the spaces after a closing quotation mark. Those after a doubled one, inside a cell, are text."""
        nonlocal quotes
        quotes += line.count('"')
        return line if quotes % 2 and re.search('(?<!")("")+ +$', line) else re.sub('" +$', '"', line)

    reader = csv.reader(
        map(trimmed, lines_of(file, name)), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line, quotes = reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{name}:{line}: this row's quotation marks do not pair up ({error}). Write one inside a cell as two."
        ) from None


def read_records(records: Records, at: int, name: str, data: DataConfig, semicolons: bool = False) -> NumberedRows:
    for line, cells in itertools.islice(records, at):
        if any(cells):
            log.warning(f"{name}:{line}: this row is above the header, and left out.")
    line, cells = next(records, (1, []))
    header = ["" if cell is None else str(cell).strip() for cell in cells]
    for kind, count in Counter(map(normal, header)).items():
        if kind and count > 1:
            raise InputError(f"{name}:{line}: two columns are called `{kind}`. Rename one.")
    empty = dict.fromkeys(filter(None, header))
    after_gap = False
    for line, cells in records:
        place = f"{name}:{line}"
        cells = list(map(_value, cells))
        filled = len(cells) - cells.count(None)
        if filled and (set(cells[len(header) :]) - {None} or len(empty) - len(cells) > _MOST_MISSING):
            raise InputError(
                f"{place}: this row has {len(cells)} cells, and the header has {len(header)}. "
                "Put quotation marks around a cell that holds the separator."
            )
        is_remark = filled == 1 and len(empty) > 1 and (after_gap or str(cells[0]).startswith("#"))
        is_header = [cell or "" for cell in cells] == header  # As in files that are joined end to end.
        if filled and (is_remark or is_header or is_total(header, cells, data)):
            log.warning(f"{place}: this row is taken for a remark, a header or a total, and left out.")
        elif filled:
            row = empty.copy()
            for title, cell in zip(header, cells, strict=False):
                if title:
                    row[title] = _typed(cell, normal(title), place, data, semicolons) if isinstance(cell, str) else cell
            yield line, row
        after_gap = not filled


def is_total(header: Sequence[str], cells: Sequence[Any], data: DataConfig) -> bool:
    """It opens with `Total` or a code fence, and after that its main columns hold nothing but amounts."""
    if not re.fullmatch(r"(?i)```|(grand |sub)?totals?:?", str(cells[0])):
        return False
    main = [cell for title, cell in zip(header[1:], cells[1:], strict=False) if normal(title) in main_columns(data)]
    return data.legacy or all(re.fullmatch(r"[-$€£]?[\d.,\s]+%?", str(cell)) for cell in main if cell)


def _value(cell: Any) -> Any:
    if isinstance(cell, datetime):
        return str(cell).removesuffix(" 00:00:00")
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("_x000D_\n", "\n")  # How xlsx spells a carriage return.
    cell = _AS_TEXT.sub(r"\1", cell)
    return (cell if "\n" in cell else cell.strip()) or None


def _typed(cell: str, kind: str, place: str, data: DataConfig, semicolons: bool) -> Any:
    """Text stays text, apart from nested columns, lists of answers, and an answer's decimal comma."""
    if kind in NESTED and re.match(r"""\[\s*[\[{]|\{\s*["']|\[]$""", cell):
        return _parsed(cell, cell.replace("}\n {", "}, {"))
    if kind in ("answers", "targets", "images") and cell.startswith("[") and not data.legacy:
        return _parsed(cell, re.sub(_QUOTED, r"\1,", cell))
    if kind not in ([normal(data.columns.answer)] if data.columns.answer else ANSWER + RESPONSE):
        return cell
    if re.fullmatch(r"#(N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|DIV/0!)", cell):
        raise InputError(f"{place}: the answer is {cell}, which is a formula's error.")
    guessed = semicolons and data.decimal == "auto"
    if guessed and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{place}: the answer {cell} could be in thousands or have decimals. Set data.decimal.")
    if (semicolons or "," in cell) and data.decimal == "auto" and re.fullmatch(r"-?\d+([.,\s]\d+)+", cell):
        log.warning("An answer such as 3,5 is 3.5 in a file with semicolons. Others stay as written: see data.decimal.")
    if (guessed or data.decimal == "comma") and re.fullmatch(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+", cell):
        return cell.replace(".", "").replace(",", ".")
    return cell


def _parsed(cell: str, with_commas: str) -> Any:
    """JSON, or what Python prints. NumPy prints no commas between items."""
    for parse, text in ((json.loads, cell), (ast.literal_eval, with_commas)):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))  # Python has sets, and keys that are not text.
    return cell
