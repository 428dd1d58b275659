"""Imports: what a config names as `file.py:name` or `module:name`, and the large libraries."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import InputError, suggest


@contextlib.contextmanager
def for_good() -> Iterator[None]:
    """Around a process's first large imports, so that the garbage collector never searches what they make."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def find(reference: str, registered: Callable[[], Mapping[str, Any]] = dict) -> Any:
    """`registered` gives what else the module has named, once it has been imported."""
    place, _, attribute = reference.rpartition(":")
    module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if attribute in registered():
            return registered()[attribute]
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        defined += registered()
        raise InputError(f"{place} has no `{attribute}`. {suggest(attribute, defined) if defined else ''}") from None


def _import_module(name: str) -> ModuleType:
    _search_last(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}.")
    _search_last(path.resolve().parent)
    spec = importlib.util.spec_from_file_location(f"treadle_user_{path.stem}", path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_last(folder: Path) -> None:
    """A user's `math.py` must not replace the standard one."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
