"""A file or folder at an fsspec URL, with the few methods of `Path` that runs and data need.

Whatever goes wrong is an `OSError`. A store that cannot be reached never looks like one that is empty.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from treadle.errors import InputError, summary
from treadle.system.files import flush, write_files

_BLOCK = 4 << 20
_RENAMES = {"file", "sftp", "ssh"}  # These show a file while it is being written, but can rename one.


def is_url(text: str) -> bool:
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", text))


@dataclass(frozen=True)
class Url:
    root: str
    inner: PurePosixPath = field(default_factory=PurePosixPath)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # They may hold a secret.

    @classmethod
    def parse(cls, text: str) -> Self:
        """It takes this process's settings of fsspec along to any other. A plain path is one of `file://`."""
        import fsspec  # Most processes never need it.

        root = text.removesuffix("/") if is_url(text) else f"file://{Path(text).expanduser().absolute()}"
        protocol = re.split("::|://", root)[0]
        try:
            names = fsspec.get_filesystem_class(protocol).protocol
        except ImportError as error:
            raise InputError(f"{text} needs a package that is not installed. {error}.") from None
        except ValueError:
            raise InputError(f"{text}: fsspec knows no {protocol}://. Some that it does: s3, gs, az, file.") from None
        settings = (fsspec.config.conf.get(name, {}) for name in ([names] if isinstance(names, str) else names))
        return cls(root, options={key: value for some in settings for key, value in some.items()})

    def __str__(self) -> str:
        return f"{self.root}/{self.inner}" if self.inner.parts else self.root

    def __truediv__(self, name: str) -> Self:
        return replace(self, inner=self.inner / name)

    @property
    def name(self) -> str:
        return self.inner.name or self.root.rpartition("/")[2]

    def entries(self) -> dict[str, int | None]:
        """The names in a folder, with the size of each that is a file. A folder that is not there has none."""
        with contextlib.suppress(FileNotFoundError), self.reached() as (store, path):
            listed = {it["name"].rstrip("/"): it for it in store.ls(path, detail=True)}
            return {
                name.rpartition("/")[2]: None if it["type"] == "directory" else it["size"]
                for name, it in listed.items()
                if name.strip("/") != path.strip("/")
            }
        return {}

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self.reached() as (store, path):
            return store.info(path)["type"] != "directory"
        return False

    def matches(self) -> list[Self]:
        """The files of a pattern, in order."""
        with self.reached() as (store, path):
            fixed = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
            folder = replace(self, root=self.root.removesuffix(path.removeprefix(fixed)))
            found = sorted(store.glob(path, detail=True).items())
        return [folder / name.removeprefix(f"{fixed}/") for name, it in found if it["type"] != "directory"]

    def is_dir(self) -> bool:
        return bool(self.entries())

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self.reached() as (store, path):
            return store.cat_file(path, start=start, end=end)

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        """A write that fails may leave a part of the file. `write_bytes` and `upload` never do."""
        with self._replacing() if "w" in mode else self.reached() as (store, path), store.open(path, mode) as file:
            yield file

    def write_bytes(self, content: bytes) -> None:
        with self._replacing() as (store, path):
            store.pipe_file(path, content)

    def upload(self, file: Path) -> None:
        with self._replacing() as (store, path):
            store.put_file(str(file), path)

    def remove(self) -> None:
        """With all that it holds, if it is there."""
        with contextlib.suppress(FileNotFoundError), self.reached() as (store, path):
            store.rm(path, recursive=True)

    @contextlib.contextmanager
    def reached(self) -> Iterator[tuple[Any, str]]:
        """fsspec's file system, and the path in it."""
        import fsspec

        try:
            store, path = fsspec.url_to_fs(self.root, **self.options)
            store.invalidate_cache()  # Other processes write there too.
            yield store, f"{path}/{self.inner}" if self.inner.parts else path
        except FileNotFoundError as error:
            raise FileNotFoundError(2, str(error.strerror or error), str(self)) from None
        except Exception as error:  # Each store's library has its own kinds.
            if isinstance(error, OSError) and error.strerror and error.filename:
                if not Path(str(error.filename)).is_relative_to(self.root.partition("://")[2]):
                    raise  # It is about the other end of a copy.
                raise OSError(error.errno, error.strerror, str(self)) from None
            raise OSError(getattr(error, "errno", None) or 5, summary(error).rstrip("."), str(self)) from None

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[tuple[Any, str]]:
        with self.reached() as (store, path):
            if not store.async_impl:  # An object store has no folders, and would make a bucket.
                store.makedirs(path.rpartition("/")[0], exist_ok=True)
            protocol = self.root.partition("://")[0]
            if protocol not in _RENAMES:
                yield store, path
                return
            yield store, f"{path}.draft"
            if protocol == "file":
                flush(Path(f"{path}.draft"))
            store.mv(f"{path}.draft", path)


Location = Path | Url


def file_sizes(folder: Location) -> dict[str, int]:
    """Of each file under a folder, by its path from there."""
    if isinstance(folder, Path):
        return {
            it.relative_to(folder).as_posix(): it.stat().st_size for it in sorted(folder.rglob("*")) if it.is_file()
        }
    sizes: dict[str, int] = {}
    for name, size in sorted(folder.entries().items()):
        inner = file_sizes(folder / name) if size is None else {"": size}
        sizes |= {f"{name}/{rest}".rstrip("/"): count for rest, count in inner.items()}
    return sizes


def read_range(file: Location, start: int, count: int) -> bytes:
    if isinstance(file, Url):
        return file.read_bytes(start, start + count) if count else b""
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(count)


def copy_file(source: Location, target: Location) -> None:
    """A file on this machine gets its name only once it is whole and on the disk."""
    if isinstance(target, Url) and isinstance(source, Path):
        return target.upload(source)
    draft = target
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.draft")
    if isinstance(source, Url) and isinstance(draft, Path):
        with source.reached() as (store, path):
            store.get_file(path, str(draft))
    else:
        with source.open("rb") as reading, draft.open("wb") as writing:
            shutil.copyfileobj(reading, writing, _BLOCK)
    if isinstance(draft, Path) and isinstance(target, Path):
        flush(draft)
        draft.replace(target)
    return None


def write_all(folder: Location, files: Mapping[str, bytes]) -> None:
    if isinstance(folder, Path):
        write_files(folder, files)
    else:
        for name, content in files.items():
            (folder / name).write_bytes(content)
