"""The one place that opens a user's text file, however their editor saved it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import InputError

MAX_LINE = 64 << 20  # Characters. Past this, a file is not what it claims to be.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, from UTF-8 or any Unicode with a byte-order mark, with any line ending."""
    path = path.expanduser()
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise InputError(f"{path}:{number}: this line is longer than the limit of {MAX_LINE:,} characters.")
                if "\0" in line or not is_unicode(line):
                    raise InputError(f"{path}:{number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield number, line.removeprefix("\ufeff")  # Files joined end to end keep their marks.
    except FileNotFoundError:
        hint = "" if path.is_absolute() else f" Relative paths start from the working directory, {Path.cwd()}."
        raise InputError(f"{path}: there is no such file.{hint}") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: this file cannot be read: {getattr(error, 'strerror', error)}.") from None


def read_text(path: Path) -> str:
    return "".join(line for _, line in read_lines(path))


def is_unicode(text: str) -> bool:
    """False for text that holds an undecodable byte or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
