"""Lets a plug-in file for ms-swift load where ms-swift is not installed.

Its rewards' base classes, its registries and what `stand_in` is given work. Whatever else it imports from `swift` is
there only by name.
"""

import importlib.util
import logging
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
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


def stand_in(working: Mapping[str, Any] = {}) -> None:
    _WORKING.update(working)
    if "swift" not in sys.modules and importlib.util.find_spec("swift") is None:
        sys.meta_path.append(_Finder())


def registered() -> dict[str, Any]:
    """The rewards that have been put in `orms`, by name."""
    return {**_WORKING["orms"], **getattr(sys.modules.get("swift.rewards"), "orms", {})}


def registry(name: str) -> dict[str, Any]:
    """One of those for environments."""
    return getattr(importlib.import_module("swift.rollout.gym_env"), name)


def response(text: str, finish_reason: str, ids: list[int], logprobs: Any) -> Any:
    """As its engines give one to a scheduler."""
    protocol = importlib.import_module("swift.infer_engine.protocol")
    names = ("ChatMessage", "ChatCompletionResponseChoice", "ChatCompletionResponse")
    message, choice, whole = (
        SimpleNamespace if isinstance(protocol, _Module) else getattr(protocol, it) for it in names
    )
    said = message(role="assistant", content=text, tool_calls=None)
    only = choice(index=0, message=said, finish_reason=finish_reason, token_ids=ids, logprobs=logprobs)
    return whole(model="policy", choices=[only], usage=None)


def bases() -> tuple[type, ...]:
    return tuple(getattr(sys.modules.get("swift.rewards"), kind.__name__, kind) for kind in (ORM, AsyncORM))
