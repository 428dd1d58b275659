"""Rows from tables, as spreadsheets and people save them. Whatever is guessed about a table is guessed here."""

import ast
import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from treadle.config.data import DataConfig
from treadle.data import layouts, legacy
from treadle.data.layouts import Row, normal
from treadle.errors import InputError
from treadle.system.files import MAX_ROW, lines_of

log = logging.getLogger(__name__)

Record = tuple[int, Sequence[Any]]  # A line's number and its cells.
TOP = 50  # The header is among this many first lines.
_SURE = 4  # The rank of a row that names the prompt's column, or two known ones.
_MOST_MISSING = 1000  # A row's missing cells are stored too, so a small file could fill the disk.
_SENTENCE = re.compile(r"\w \w+ \w|: |[.?!]$")
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.\s]\d{3})+(,\d+)?")
_TOTAL = re.compile(r"```|(grand |sub)?totals?:?", re.IGNORECASE)
_BROKEN_FORMULA = re.compile(r"#(N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|DIV/0!)")
_NESTED = re.compile(r"""\[\s*[\[{]|\{\s*["']|\[]$""")
_QUOTED = re.compile(r"""((['"])(?:\\.|(?!\2).)*+\2?)\s*,?""")


def read_delimited(file: IO[str], name: str, data: DataConfig) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_ROW)
    top = list(itertools.islice(lines_of(file, name), TOP))
    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    tops = {mark: list(csv.reader(top, delimiter=mark)) for mark in separators}
    separator = max(separators, key=lambda mark: find_header(tops[mark], data)[0])
    (rank, *_), at, known = find_header(tops[separator], data)
    is_table = known > 1 and ", " not in top[at] if "".join(top[:at]).strip() else rank == _SURE
    if name.lower().endswith((".txt", ".txt.gz")) and not (known if data.legacy else is_table):
        return ((n, {"prompt": line.strip()}) for n, line in enumerate(lines_of(file, name), 1) if line.strip())
    quoting = True
    if separator == "\t":  # Many programs write these with no quoting, so that a quotation mark is just text.
        try:
            quoting = all(_records(file, name, separator, True))
        except InputError:
            quoting = False
    if known and len(tops[separator][at]) == 1 and not data.legacy:
        separator = "\x1f"  # One column has no separator, and nobody types this one.
    commas = data.decimal == "comma" or (data.decimal == "auto" and separator == ";")
    return read_records(_records(file, name, separator, quoting), name, data, commas)


def _records(file: IO[str], name: str, separator: str, quoting: bool) -> Iterator[Record]:
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line for line in lines_of(file, name)),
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


def known_columns(data: DataConfig) -> set[str]:
    named = {normal(name) for _, name in data.columns if name}
    return {*layouts.PROMPT, *layouts.ANSWER, *layouts.RESPONSE, *layouts.SYSTEM, *named}


def find_header(top: Sequence[Sequence[Any]], data: DataConfig) -> tuple[tuple[int, ...], int, int]:
    """The first of the most plausible rows: how well it fits, its index, and how many of its names are known."""
    if data.legacy:
        return legacy.header(top, known_columns(data))
    ranks, widths, known = zip(*(_rank(cells, data) for cells in top or [[]]), strict=True)
    rivals = [at for at, rank in enumerate(ranks) if rank == max(ranks)]
    at = max(rivals, key=lambda at: widths[at] if known[at] else 0)  # A title can name a column too, but is narrower.
    return (ranks[at], -rivals[0], widths[at]), at, known[at]


def _rank(cells: Sequence[Any], data: DataConfig) -> tuple[int, int, int]:
    """How plausible a row is as the header, how many names it has, and how many of them are known."""
    texts = [str(cell) for cell in cells if cell and not str(cell).isdigit()]
    names = set(map(normal, texts)) - {""}
    known = names & known_columns(data)
    is_prose = any(text.startswith(" ") for text in texts) and any(map(_SENTENCE.search, texts))
    if is_prose or not known:
        return bool(known) + (len(names) > 1), len(names), 0
    has_prompt = known & {*layouts.PROMPT, normal(data.columns.prompt or "")}
    return _SURE if has_prompt or len(known) > 1 else _SURE - 1, len(names), len(known)


def read_records(records: Iterable[Record], name: str, data: DataConfig, commas: bool) -> Iterator[tuple[int, Row]]:
    records = iter(records)
    if not (top := list(itertools.islice(records, TOP))):
        return
    _, at, _ = find_header([cells for _, cells in top], data)
    line, cells = top[at]
    if above := [str(number) for number, cells in top[:at] if any(map(_value, cells))]:
        log.warning(f"{name}:{line}: this is the header, so the lines above it are left out: {', '.join(above)}.")
    header = ["" if cell is None else str(cell).strip() for cell in cells]
    width = max((at + 1 for at, title in enumerate(header) if title), default=0)
    kinds = [normal(title) for title in header[:width]]
    if twice := [kind for kind, count in Counter(kinds).items() if kind and count > 1]:
        raise InputError(f"{name}:{line}: two columns are called `{twice[0]}`. Rename one.")
    answers = {normal(data.columns.answer)} if data.columns.answer else {*layouts.ANSWER, *layouts.RESPONSE}
    after_gap = False
    for line, cells in itertools.chain(top[at + 1 :], records):
        cells = [_value(cell) for cell in cells]
        filled = len(cells) - cells.count(None)
        spills = len(cells) > len(header) and any(cell is not None for cell in cells[width:])
        if spills or (filled and len(cells) < width - _MOST_MISSING):
            raise InputError(
                f"{name}:{line}: this row has {len(cells)} cells, and the header has {len(header)}. "
                "Put quotation marks around a cell that holds the separator."
            )
        lone = filled == 1 and (after_gap or str(cells[0]).startswith("#")) and sum(map(bool, header[:width])) > 1
        repeated = [cell or "" for cell in cells] == header  # As in files that are joined end to end.
        if filled and (lone or repeated or _is_total_or_rule(cells, kinds, data)):
            log.warning(f"{name}:{line}: this row is taken for a remark, a total or a header, and left out.")
        elif filled:
            row = {}
            for title, kind, cell in zip(header, kinds, cells + [None] * width, strict=False):
                if isinstance(cell, str) and kind in layouts.NESTED:
                    cell = _parsed(cell, cell.replace("}\n {", "}, {")) if _NESTED.match(cell) else cell
                elif isinstance(cell, str) and kind in ("answers", "targets") and cell[0] == "[" and not data.legacy:
                    cell = _parsed(cell, _QUOTED.sub(r"\1,", cell))
                elif isinstance(cell, str) and kind in answers:
                    cell = _answer(cell, f"{name}:{line}", commas, data.decimal == "auto")
                if title:
                    row[title] = cell
            yield line, row
        after_gap = not filled


def _is_total_or_rule(cells: Sequence[Any], kinds: Sequence[str], data: DataConfig) -> bool:
    """A total has only amounts in the columns that are read. Markdown rules a line under its header."""
    if _TOTAL.fullmatch(str(cells[0])):
        read = [cell for kind, cell in zip(kinds[1:], cells[1:], strict=False) if cell and kind in known_columns(data)]
        return data.legacy or all(re.fullmatch(r"[-$€£]?[\d.,\s]+%?", str(cell)) for cell in read)
    return not data.legacy and all(cell is None or re.fullmatch(":?-+:?", str(cell)) for cell in cells)


def _value(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("_x000D_\n", "\n")  # How xlsx spells a carriage return.
    cell = cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # Keeps Excel from parsing it.
    return (cell if "\n" in cell else cell.strip()) or None


def _parsed(cell: str, with_commas: str) -> Any:
    """JSON, or what Python prints. NumPy prints no commas between items."""
    for parse, text in ((json.loads, cell), (ast.literal_eval, with_commas)):
        try:
            return json.loads(json.dumps(parse(text)))  # Python has sets, and keys that are not text.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def _answer(cell: str, place: str, commas: bool, guessed: bool) -> str:
    if _BROKEN_FORMULA.fullmatch(cell):
        raise InputError(f"{place}: the answer is {cell}, which is a formula's error.")
    if cell.startswith(("['", '["')):
        log.warning("An answer such as ['a', 'b'] is one text. If it lists accepted answers, call the column answers.")
    if not (commas and _DECIMAL_COMMA.fullmatch(cell)):
        if _GROUPED.fullmatch(cell) if commas else guessed and _DECIMAL_COMMA.fullmatch(cell):
            log.warning("An answer such as 1.250 or 1,250 is kept as it is written. Check it, and see data.decimal.")
        return cell
    if guessed and _THOUSANDS.fullmatch(cell):
        raise InputError(f"{place}: the answer {cell} could be in thousands or have decimals. Set data.decimal.")
    if guessed:
        log.warning("In a file with semicolons, an answer such as 3,5 is read as 3.5. data.decimal=point keeps it.")
    return cell.replace(".", "").replace(",", ".")
