"""Functions and their arguments on their way to another process of the same Python."""

import io
import marshal
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def send_with_its_code(value: Any) -> None:
    """From now on, what is pickled from this value's file or the files beside it needs none of them to be unpickled."""
    home = getattr(sys.modules.get(value.__module__), "__file__", None)
    installed = (Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("purelib", "stdlib"))))
    if home and not any(Path(home).is_relative_to(folder) for folder in installed):
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if file and Path(file).parent == Path(home).parent and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
