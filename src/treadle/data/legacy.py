"""How version 0.1 chose a table's header, for `LegacyData` alone."""

from collections.abc import Sequence
from typing import Any

from treadle.data.layouts import normal


def header(top: Sequence[Sequence[Any]], known: set[str]) -> tuple[tuple[int, ...], int, int]:
    """As `tables.find_header`, but it is the row with the most known names, wherever that is."""
    names = [{normal(str(cell)) for cell in cells if cell} - {""} for cells in top or [[]]]
    fits = [(len(row & known), len(row)) for row in names]
    at = fits.index(max(fits)) if max(fits)[0] else next((at for at, row in enumerate(names) if len(row) > 1), 0)
    return fits[at], at, fits[at][0]
