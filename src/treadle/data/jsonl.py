"""Rows from a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.config.text import is_unicode, read_lines
from treadle.errors import InputError


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are passed over."""
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            row = json.loads(line, strict=False)  # People type tabs inside strings.
        except json.JSONDecodeError as error:
            problem = f"this is not valid JSON: {error.msg}, column {min(error.pos + 1, len(line))}"
            raise InputError(f"{path}:{number}: {problem}. Each line must hold one whole JSON object.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}:{number}: this row is nested too deeply, or has too long a number.") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}:{number}: this line holds a {type(row).__name__}, not one JSON object.")
        if "\\ud" in line.lower() and not is_unicode(json.dumps(row, ensure_ascii=False)):
            raise InputError(f"{path}:{number}: this row holds half of a Unicode surrogate pair.")
        yield number, row
