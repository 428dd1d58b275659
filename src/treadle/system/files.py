"""Reading a user's text file, however their editor saved it, and writing ours so that a crash never tears one."""

import codecs
import contextlib
import errno
import gzip
import io
import itertools
import logging
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from treadle.errors import InputError

log = logging.getLogger(__name__)

MAX_ROW = 64 << 20  # Characters. Past this, a file is not what it claims to be.
MAX_DEPTH = 64  # Of lists and objects inside each other.
_BLOCK = 1 << 20
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # Only these have zero bytes.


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
        start = raw.read(4)
        raw.seek(0)
        sample = _sample(raw)
        is_wide = b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in sample and not is_wide:  # Almost any bytes would pass for UTF-16.
            raise InputError(f"{path}: this is not UTF-8 text, since it holds a NUL character. Save it as UTF-8.")
        candidates = _WIDE if is_wide else ["utf_8", encoding or "cp1252"]
        # Maths and code look like noise to the library, so no reading is ruled out for that, and UTF-8 comes first.
        matches = charset_normalizer.from_bytes(
            sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
        )
        match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
        if match is None:
            raise InputError(f"{path}: this is not UTF-8 text. Save the file as UTF-8{remedy}.")
        if match.encoding == "cp1252" and not encoding:
            log.warning(f"{path} is not UTF-8, so it is read as Windows-1252. If wrong, save it as UTF-8{remedy}.")
        raw.seek(0)
        yield io.TextIOWrapper(raw, "utf-8-sig" if match.encoding == "utf_8" else match.encoding)


def read_text(path: Path, limit: int = MAX_ROW) -> str:
    with open_text(path) as file:
        if len(text := file.read(limit + 1)) > limit:
            raise InputError(f"{path}: this file is longer than the limit of {limit:,} characters.")
    return text


def lines_of(file: IO[str], name: str) -> Iterator[str]:
    """From its start, without the marks that are left where files were joined."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise InputError(f"{name}:{number}: this row is longer than the limit of {MAX_ROW:,} characters.")
        yield line.strip("\ufeff\x1a")


def _sample(raw: IO[bytes]) -> bytes:
    """Of a file that may be larger than memory: its first block that is not ASCII, up to the end of a character."""
    first = raw.read(_BLOCK)
    blocks = itertools.chain([first], iter(lambda: raw.read(_BLOCK), b""))
    block = next((block for block in blocks if not block.isascii()), first)
    ends = (end for end in range(_BLOCK, 0, -4) if block[end - 1] < ord("0"))  # No character goes on after such a byte.
    return block if len(block) < _BLOCK else block[: next(ends, _BLOCK)]


def is_unicode(text: str) -> bool:
    """False for text that holds an undecodable byte or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def flush(*paths: Path) -> None:
    """Put files, or the lists of names in folders, on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot, for a folder.
                raise
        finally:
            os.close(descriptor)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_text(path: Path, text: str) -> None:
    """It needs no room on the disk if the file already holds the text."""
    if not (path.exists() and path.read_bytes() == text.encode()):
        (draft := path.with_name(f".{path.name}.draft")).write_bytes(text.encode())
        flush(draft)
        flush(draft.replace(path).parent)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty draft, which takes the folder's place if the block ends well."""
    draft, old = (folder.with_name(f".{folder.name}.{kind}") for kind in ("draft", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        flush(*draft.rglob("*"), draft)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        flush(draft.rename(folder).parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
