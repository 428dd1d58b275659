"""Rows from JSON: one object a line, objects over several lines, an array of them, or one object around them all."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from treadle.compat.regex import possessive
from treadle.data.layouts import PROMPT, Row, normal
from treadle.errors import InputError
from treadle.system.files import MAX_DEPTH, MAX_ROW

_BLOCK = 1 << 20
MAX_WRAPPED = 1 << 30  # Characters of an object around all the rows, which is parsed whole.
# Files joined end to end keep their byte-order marks, and text from a chat keeps its fence.
_BETWEEN = re.compile(possessive(r"[\s,\ufeff\x1a]+|(?:```|//|#).*\n"))
_OPEN_STRING = re.compile('"' + possessive(r'[^"\\]++|\\.') + r"\\?\Z", re.DOTALL)
_decode = json.JSONDecoder(strict=False).raw_decode  # People type tabs inside strings.


def read_objects(file: IO[str], name: str) -> Iterator[tuple[int, Row]]:
    """Each row with its line. Rows inside one object are numbered instead."""
    objects = _objects(file, name)
    first = list(itertools.islice(objects, 2))
    inner = _unwrapped(first[0][1], name) if len(first) == 1 else None
    if inner is not None:
        may_be_long = first[0][2] > MAX_ROW
        sizes = (len(json.dumps(row, ensure_ascii=False)) if may_be_long else 0 for row in inner)
        first, objects = [], zip(itertools.count(1), inner, sizes)
    for line, row, size in itertools.chain(first, objects):
        if size > MAX_ROW:
            raise _too_long(name, line)
        yield line, row


def _too_long(name: str, line: int) -> InputError:
    return InputError(f"{name}:{line}: this row is longer than the limit of {MAX_ROW:,} characters.")


def _objects(file: IO[str], name: str) -> Iterator[tuple[int, Row, int]]:
    """Each with its line and its length."""
    text, at, line, rows = "", 0, 1, 0
    in_array = ended = False
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if not (rows or in_array) and text.startswith("[", at):
            in_array, at = True, at + 1
            continue
        if in_array and text.startswith("]", at):
            in_array, at = False, at + 1
            continue
        try:
            row, end = _decode(text, at)
        except json.JSONDecodeError as error:
            in_comment = error.pos == at and "\n" not in text[at:]
            cut_off = error.pos > len(text) - 16 or in_comment or _OPEN_STRING.match(text, error.pos)
            may_wrap = not (rows or in_array) and len(text) - error.pos <= MAX_ROW
            if cut_off and len(text) - at > MAX_ROW and not may_wrap:
                raise _too_long(name, line) from None
            if cut_off and len(text) - at > MAX_WRAPPED:
                raise InputError(
                    f"{name}: this object is longer than the limit of {MAX_WRAPPED:,} characters. Save a row a line."
                ) from None
            if cut_off and not ended:
                more = file.read(max(_BLOCK, min(len(text) - at, MAX_WRAPPED // 4)))
                text, at, ended = text[at:] + (more or "\n"), 0, not more
                continue
            if at == len(text) and not in_array:
                return
            line -= at == len(text)  # The newline that was added at the end.
            where = line + text.count("\n", at, min(error.pos, len(text.rstrip())))
            problem = "the file ends before its array does" if at == len(text) else error.msg.removesuffix(" at")
            raise InputError(f"{name}:{line}: this is not valid JSON: {problem}, at line {where}.") from None
        except RecursionError:
            raise InputError(f"{name}:{line}: this row is nested too deeply. The limit is {MAX_DEPTH}.") from None
        except ValueError:
            raise InputError(f"{name}:{line}: this row has too long a number.") from None
        if not isinstance(row, dict):
            raise InputError(f"{name}:{line}: this line holds a {type(row).__name__}, not one JSON object.")
        yield line, row, end - at
        line, at, rows = line + text.count("\n", at, end), end, rows + 1


def _unwrapped(whole: Row, name: str) -> list[Row] | None:
    """The rows inside a file's only object, as an API or pandas writes them. None if it is itself a row."""
    values = list(whole.values())
    prompt = next((value for key, value in whole.items() if normal(key) in PROMPT), None)
    if isinstance(prompt, dict) and all(isinstance(it, dict) and it.keys() == prompt.keys() for it in values):
        return [{key: column[index] for key, column in whole.items()} for index in prompt]
    if _all(prompt, str | list) and all(isinstance(it, list) and len(it) == len(prompt or ()) for it in values):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    if prompt is not None:
        return None
    if _all(whole.get("columns"), str) and _all(whole.get("data"), list):
        if any(len(cells) > len(whole["columns"]) for cells in whole["data"]):
            raise InputError(f"{name}: a row under `data` has more cells than there are `columns`.")
        return [dict(zip(whole["columns"], cells, strict=False)) for cells in whole["data"]]
    lists = [key for key, it in whole.items() if _all(it, dict) and any(normal(column) in PROMPT for column in it[0])]
    if len(lists) > 1:
        raise InputError(f"{name}: it has rows under each of {', '.join(lists)}. Save each in a file of its own.")
    return whole[lists[0]] if lists else None


def _all(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)
