"""Reads a run's logs from outside, where they may be missing, damaged or still growing."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Line = dict[str, Any]


def read_lines(path: Path) -> Iterator[Line]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line
            elif text.endswith(b"\n") and text.strip():  # The last may be half written.
                log.warning(f"{path}:{number}: this line cannot be read, and is left out.")
