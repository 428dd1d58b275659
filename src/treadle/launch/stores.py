"""Where a run's checkpoints are: in its folder, or at the URL of `checkpoint.to`."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.checkpoint.remote import RemoteStore
from treadle.checkpoint.store import BaseStore, CheckpointStore
from treadle.errors import InputError
from treadle.runs.folder import THUMBNAILS, RunFolder, mirror_of, read_facts
from treadle.runs.pinned import PINNED
from treadle.system.urls import Url, is_url


def store_of(run: Path) -> BaseStore:
    """Of any folder, which need not be a run's."""
    url = None
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        url = json.loads((run / "run.json").read_bytes()).get("checkpoints")
    return RemoteStore(Url.parse(url)) if isinstance(url, str) and is_url(url) else CheckpointStore(run)


def own_store(folder: RunFolder) -> BaseStore:
    return RemoteStore(folder.mirror.url) if folder.mirror else CheckpointStore(folder.path)


@contextlib.contextmanager
def reaching() -> Iterator[None]:
    """Before any work, a store that does not answer is a fault of the input."""
    try:
        yield
    except OSError as error:
        if not is_url(str(error.filename)):
            raise
        raise InputError(f"{error.filename} cannot be reached: {error.strerror}.") from None


def open_store(to: str | None, folder: RunFolder, restart: bool) -> None:
    """Give the folder its mirror, and the pinned inputs of any run there. Nothing at the URL is changed yet."""
    url = None if to is None else _checked(to, folder)
    own = {} if restart else folder.facts()
    if url:
        folder.mirror = mirror_of(folder.path, url)
        facts, steps = _facts(url), RemoteStore(url).steps()
        if steps and (restart or not facts):
            held = "a run, which --restart cannot set aside" if facts else "checkpoints, but no run.json"
            raise InputError(f"checkpoint.to: {url} holds {held}. Choose another URL.")
        folder.mirrored = {} if restart else facts
    before, now = own.get("checkpoints"), url and str(url)
    if own and before != now and (before or own.get("finished") or folder.mirrored or store_of(folder.path).steps()):
        raise InputError(
            f"checkpoint.to is {now or 'not set'}, but the run in {folder.name} keeps its checkpoints "
            f"{f'at {before}' if before else 'in that folder'}. Set it back, or choose another output_dir. "
            f"To take the run along, add --from {folder.name} as well."
        )
    if folder.mirror and folder.mirrored:
        folder.mirror.fetch_folder(PINNED)


def _checked(to: str, folder: RunFolder) -> Url:
    try:
        url = Url.parse(to)
    except InputError as error:
        raise InputError(f"checkpoint.to: {error}") from None
    if url.root.startswith("memory:") or re.search(r"[*?\[]", url.root):
        raise InputError(f"checkpoint.to: {to} must name one folder that other processes can reach.")
    if url.root.startswith("file://") and Path(url.root.removeprefix("file://")).resolve() == folder.path.resolve():
        raise InputError("checkpoint.to is output_dir itself, where checkpoints go anyway. Leave it out.")
    return url


def _facts(url: Url) -> dict[str, Any]:
    """What its run.json says, which is nothing at a new URL."""
    if "run.json" not in url.entries():
        return {}
    return read_facts(url) | {"checkpoints": str(url), "finished": False}


@contextlib.contextmanager
def as_folder(run: str) -> Iterator[str]:
    """For `URL` or `URL@STEP`: the same with a temporary folder of that run, whose checkpoints stay where they are."""
    if not is_url(run):
        yield run
        return
    place, step = re.fullmatch(r"(.+?)/?(@\d{1,9})?", run, re.DOTALL).groups("")  # type: ignore[union-attr]
    url = Url.parse(place)
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        if not (facts := _facts(url)):
            raise InputError(f"{url} holds no run. Give the checkpoint.to of one.")
        (Path(scratch) / "run.json").write_text(json.dumps(facts))
        mirror = mirror_of(Path(scratch), url)
        mirror.fetch_logs()
        for name in (PINNED, THUMBNAILS):
            mirror.fetch_folder(name)
        try:
            yield scratch + step
        except InputError as error:
            raise InputError(str(error).replace(str(Path(scratch).resolve()), str(url))) from None
