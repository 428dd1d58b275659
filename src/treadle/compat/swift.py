"""Lets a plug-in file for ms-swift load where ms-swift is not installed.

Its rewards' base classes and their registry work. Whatever else it imports from `swift` is there only by name.
"""

import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


_WORKING: dict[str, Any] = {
    "ORM": ORM,
    "AsyncORM": AsyncORM,
    "get_logger": lambda *_, **__: logging.getLogger("swift"),
    **{registry: {} for registry in ("orms", "rm_plugins", "multi_turns", "envs", "context_managers")},
}


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        def refuse(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} needs ms-swift itself, which is not installed.")

        if name.startswith("__"):
            raise AttributeError(name)
        return _WORKING[name] if name in _WORKING else type(name, (), {"__init__": refuse})


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "swift" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_in() -> None:
    if "swift" not in sys.modules and importlib.util.find_spec("swift") is None:
        sys.meta_path.append(_Finder())


def registered() -> dict[str, Any]:
    """The rewards that have been put in `orms`, by name."""
    return {**_WORKING["orms"], **getattr(sys.modules.get("swift.rewards"), "orms", {})}


def bases() -> tuple[type, ...]:
    return tuple(getattr(sys.modules.get("swift.rewards"), kind.__name__, kind) for kind in (ORM, AsyncORM))
