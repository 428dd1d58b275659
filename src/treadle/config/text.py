"""The one place that opens a user's text file, however their editor saved it."""

import codecs
import contextlib
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from treadle.errors import InputError

log = logging.getLogger(__name__)

MAX_ROW = 64 << 20  # Characters. Past this, a file is not what it claims to be.
MAX_DEPTH = 64  # Of lists and objects inside each other.
_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Any bytes can be read as Windows-1252. These would not be Western text: letters that it hardly uses, long runs of
# accents, a sign inside a word, and what is really UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\0\x81\x83\x86-\x8b\x8d-\x90\x98\x9a\x9b\x9d-\x9f]|[\x80-\x9f\xa1-\xff]{4}|[\xc0-\xd6\xd8-\xff]{3}"
    rb"|[a-z][\xa1-\xaa\xb3\xb9\xbc-\xbf][a-z]|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}"
)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Unzipped, if it is gzipped. Whatever goes wrong in reading it becomes an error that names it."""
    try:
        with (path := path.expanduser()).open("rb") as raw:
            if not raw.seekable():
                raise InputError(f"{path}: this is a pipe, which cannot be read twice. Save it as a file.")
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            yield file
    except FileNotFoundError:
        raise no_such_file(path) from None
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this file cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def no_such_file(path: Path) -> InputError:
    hint = "" if path.is_absolute() else f" Relative paths start from the working directory, {Path.cwd()}."
    return InputError(f"{path}: there is no such file.{hint}")


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "") -> Iterator[IO[str]]:
    """Every line ends in a plain newline. `encoding` is for a file that turns out not to be Unicode."""
    with open_bytes(path) as raw:
        encoding = _unicode(raw) or encoding or _western(raw, path, remedy)
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding)


def read_text(path: Path, limit: int = MAX_ROW) -> str:
    with open_text(path) as file:
        if len(text := file.read(limit + 1)) > limit:
            raise InputError(f"{path}: this file is longer than the limit of {limit:,} characters.")
    return text


def _unicode(raw: IO[bytes]) -> str | None:
    start = raw.read(_BLOCK)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if unmarked := re.match(rb"([^\0]\0[^\0]\0)|\0[^\0]\0[^\0]", start):
        return "utf-16-le" if unmarked[1] else "utf-16-be"
    decoder, block = codecs.getincrementaldecoder("utf-8")(), start
    with contextlib.suppress(UnicodeDecodeError):
        while b"\0" not in block:
            decoder.decode(block, final=not block)
            if not block:
                return "utf-8-sig"
            block = raw.read(_BLOCK)
    return None


def _western(raw: IO[bytes], path: Path, remedy: str) -> str:
    raw.seek(0)
    if not any(map(_NOT_WESTERN.search, iter(lambda: raw.read(_BLOCK), b""))):
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8{remedy}.")
        return "cp1252"
    raw.seek(0)
    lines = enumerate(iter(lambda: raw.readline(MAX_ROW), b""), 1)
    bad = ((n, line) for n, line in lines if b"\0" in line or not is_unicode(line.decode(errors="surrogateescape")))
    number, line = next(bad, (1, b""))
    cause = ", since it holds a NUL character" * (b"\0" in line)
    raise InputError(f"{path}:{number}: this is not UTF-8 text{cause}. Save the file as UTF-8{remedy}.")


def is_unicode(text: str) -> bool:
    """False for text that holds an undecodable byte or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
