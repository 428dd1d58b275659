"""Changes to files that a crash leaves either whole or not made."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path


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
