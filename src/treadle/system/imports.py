"""Imports what a config names as `file.py:name` or `module:name`, and pickles it for another process."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import io
import marshal
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast

import cloudpickle

from treadle.errors import InputError, suggest

T = TypeVar("T")


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def pickled_once(value: T) -> T:
    """Stands for a value in calls to many other processes, where it arrives as itself."""
    return cast(T, Unpickled(cloudpickle.loads, (pickled(value),)))


@dataclass(frozen=True)
class Unpickled:
    """It arrives in another process as `make(*args)`."""

    make: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.make, self.args


def send_with_its_code(value: Any) -> None:
    """From now on, what is pickled from this value's file or the files beside it needs none of them to be unpickled."""
    home = getattr(sys.modules.get(value.__module__), "__file__", None)
    installed = (Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("purelib", "stdlib"))))
    if home and not any(Path(home).is_relative_to(folder) for folder in installed):
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if file and Path(file).parent == Path(home).parent and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
