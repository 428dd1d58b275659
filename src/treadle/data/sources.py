"""What a source names (a file, a folder, a pattern, a URL or a hub data set), and the reader that each file needs.

A file's first bytes say what it is, since names often lie.
"""

import glob
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from treadle.config.data import DataConfig
from treadle.data import generated
from treadle.data.arrow import read_arrow, rows_of
from treadle.data.layouts import Row
from treadle.data.objects import read_objects
from treadle.data.tables import read_delimited
from treadle.data.workbooks import read_workbook
from treadle.errors import InputError, summary
from treadle.system.files import no_such_file, open_bytes, open_text
from treadle.system.urls import Url, copy_file, file_sizes, is_url

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "this is an old or an encrypted Excel file. Save it as xlsx, with no password.",
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_JSON_OPENING = re.compile(r"""(\[\s*)?\{\s*["'}]|\[ *(\n|//)""")  # Not `[Task 1]` or `{x | x > 0}`.


def read_file(path: Path, data: DataConfig, sheet: str | None = None) -> Iterator[tuple[int, Row]]:
    """Each row with its line or, where a file has no lines, its number."""
    with open_bytes(path) as raw:
        start = raw.read(32)
    if problem := next((problem for mark, problem in _REFUSED.items() if start.startswith(mark)), None):
        raise InputError(f"{path}: {problem}")
    if start.startswith(b"PK\x03\x04"):
        yield from read_workbook(path, sheet, data)
    elif sheet is not None:
        raise InputError(f"{path}: `:{sheet}` names a sheet, but this is no xlsx file.")
    elif start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        yield from read_arrow(path, start, data.legacy)
    else:
        with open_text(path, data.encoding, ", or set data.encoding") as file:
            kinds = {suffix.lower() for suffix in path.suffixes}
            opens_as_json = _JSON_OPENING.match(file.read(4096).lstrip())
            file.seek(0)
            if kinds & {".json", ".jsonl", ".ndjson"} or opens_as_json:
                yield from read_objects(file, str(path))
            else:
                yield from read_delimited(file, str(path), data)


TRAINING, HELD_OUT = ("train",), ("validation", "val", "dev", "eval", "test")
MAX_SAMPLED = 100_000_000
_FORM = re.compile(r"(?P<place>.+?)(@\[(?P<start>-?\d+)?:(?P<stop>-?\d+)?\])?(#(?P<count>\d+))?", re.DOTALL)
_HUB = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<subsets>[^:]*)(:(?P<split>.+))?)?")
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # `datasets` writes these.

Part = tuple[str, Iterator[tuple[int, Row]]]  # A file's name, and its rows with their lines.


@dataclass(frozen=True)
class Source:
    place: str
    window: slice
    count: int | None  # How many rows to sample.

    @staticmethod
    def parse(text: str) -> "Source":
        """`place[@[start:stop]][#count]`. The name of a file that exists is never taken apart."""
        if _exists(text) or not (found := _FORM.fullmatch(text)):
            return Source(text, slice(None), None)
        start, stop, count = (int(found[key]) if found[key] else None for key in ("start", "stop", "count"))
        if count is not None and not 0 < count <= MAX_SAMPLED:
            raise InputError(f"{text}: the number after # must be from 1 to {MAX_SAMPLED:,}.")
        return Source(found["place"], slice(start, stop), count)

    def parts(self, data: DataConfig, splits: tuple[str, ...]) -> list[Part]:
        """Where there are several splits, the first of `splits` that is there is read."""
        if self.place.startswith(generated.PREFIX) and not _exists(self.place):
            return [(self.place, generated.generate(self.place, self.count, data.seed, splits == HELD_OUT))]
        if is_url(self.place):
            return [(str(url), _read_url(url, data, sheet)) for url, sheet in _at_url(self.place, splits)]
        place, _, inner = self.place.rpartition(":")
        if _exists(self.place) or not _exists(place):
            place, inner = self.place, ""
        path = Path(place).expanduser()
        if path.is_dir():
            names = [file.relative_to(path) for file in sorted(path.rglob("*"))]
            return [(str(path / it), read_file(path / it, data)) for it in _in_folder(path, names, splits, inner)]
        if _exists(place):
            return [(place, read_file(path, data, inner or None))]
        if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
            return [(file, read_file(Path(file), data)) for file in matches]
        if place.startswith("ms::"):
            raise InputError(f"{place}: ModelScope's hub is not supported. Download the data, and name its folder.")
        hub = _HUB.fullmatch(place.removeprefix("hf::"))
        if not hub or hub["id"].lower().endswith((*SUFFIXES, ".gz", ".txt")):
            raise no_such_file(path)
        wanted = (hub["split"],) if hub["split"] else splits
        subsets = (hub["subsets"] or "").split("/")
        return [(place, read_hub(hub["id"], subset or None, wanted, data.legacy)) for subset in subsets]


def read_hub(name: str, subset: str | None, splits: tuple[str, ...], legacy: bool) -> Iterator[tuple[int, Row]]:
    import datasets

    try:
        found = datasets.load_dataset(name, subset)
    except Exception as error:  # The hub, the network and each format have their own kinds.
        raise InputError(
            f"{name} is not a file, a folder or a data set that the hub serves. {summary(error)}"
        ) from None
    if (split := next((split for split in splits if split in found), None)) is None:
        raise InputError(
            f"{name} has no {splits[0]} split, only {', '.join(found)}. Name one: {name}:{subset or ''}:{min(found)}"
        )
    yield from rows_of(found[split].data.to_batches(1024), legacy)


def _at_url(text: str, splits: tuple[str, ...]) -> list[tuple[Url, str | None]]:
    """Each file, with any sheet that is named. On the web, a URL is one file, whatever it looks like."""
    if text.startswith(("http://", "https://")):
        return [(Url.parse(text), None)]
    place, inner = (found[1], found[2]) if (found := re.fullmatch(r"(.+://.+/[^/]*):([^/:]+)", text)) else (text, "")
    try:
        if Url.parse(text).is_file():
            return [(Url.parse(text), None)]
        if (url := Url.parse(place)).is_file():
            return [(url, inner or None)]
        if names := sorted(map(Path, file_sizes(url))):
            return [(url / str(name), None) for name in _in_folder(url, names, splits, inner)]
        if matches := Url.parse(text).matches():
            return [(match, None) for match in matches]
    except OSError as error:
        raise InputError(f"{text} cannot be read: {error.strerror}.") from None
    raise InputError(f"{text}: there is no such file.")


def _read_url(url: Url, data: DataConfig, sheet: str | None) -> Iterator[tuple[int, Row]]:
    """From a copy, since the readers go back and forth in a file."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        copy = Path(scratch, url.name.partition("?")[0][-100:] or "data")
        try:
            copy_file(url, copy)
            yield from read_file(copy, data, sheet)
        except FileNotFoundError:
            raise InputError(f"{url}: there is no such file.") from None
        except OSError as error:
            raise InputError(f"{url} cannot be read: {error.strerror}.") from None
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(url))) from None


def _in_folder(folder: Path | Url, inside: list[Path], splits: tuple[str, ...], named: str) -> list[Path]:
    """Which of the paths `inside` it to read."""
    files = {
        file: set(re.split(r"[\W_\d]+", str(file).lower()))
        for file in inside
        if not any(part.startswith((".", "~$", "cache-")) for part in file.parts)
        and file.name.lower().removesuffix(".gz").endswith(SUFFIXES)
        and file.name not in _NOT_ROWS
    }
    if not files:
        raise InputError(f"{folder}: this folder has no data files. Their names end in {', '.join(SUFFIXES)}.")
    present = [split for split in (*TRAINING, *HELD_OUT) if any(split in words for words in files.values())]
    if not present and not named:
        return list(files)
    for split in [named] if named else splits:
        if chosen := [file for file, words in files.items() if split in words]:
            return chosen
    raise InputError(
        f"{folder}: none of its files is named for the {named or splits[0]} split. Name the files themselves"
        + (f", or a split that is there: {folder}:{present[0]}" if present else ".")
    )


def _exists(place: str) -> bool:
    try:
        return bool(place) and Path(place).expanduser().exists()
    except (OSError, RuntimeError):  # Too long a name, or the home of no user.
        return False
