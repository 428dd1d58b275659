"""Where version 0.1 took a table's header to be. It serves only to recognise the data of that version's runs."""

import csv
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from treadle.config.data import DataConfig
from treadle.data.layouts import ANSWER, PROMPT, RESPONSE, SYSTEM, normal


def header(rows: Iterable[Sequence[Any]], data: DataConfig) -> tuple[tuple[int, int], int]:
    """The row with the most known names, and then with the most names: those two counts, and its index."""
    known = {*PROMPT, *ANSWER, *RESPONSE, *SYSTEM} | {normal(name) for _, name in data.columns if name}
    names = [{normal(str(cell)) for cell in cells if cell} - {""} for cells in itertools.islice(rows, 50)] or [set()]
    fits = [(len(row & known), len(row)) for row in names]
    at = fits.index(max(fits)) if max(fits)[0] else next((at for at, row in enumerate(names) if len(row) > 1), 0)
    return fits[at], at


def layout(top: Sequence[str], name: str, data: DataConfig) -> tuple[str, int] | None:
    """The separator and the header's index, or None for a prompt a line."""
    marks = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    headers = {mark: header(csv.reader(top, delimiter=mark), data) for mark in marks}
    separator = max(marks, key=lambda mark: headers[mark][0])
    (known, _), at = headers[separator]
    return None if name.lower().endswith(".txt") and not known else (separator, at)
