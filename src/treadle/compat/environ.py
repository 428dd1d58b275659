"""Environment variables that differ between the tasks of one process, as each episode's key must."""

import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

_ADDED: ContextVar[Mapping[str, str] | None] = ContextVar("added_variables", default=None)


class _ContextEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        try:
            return super().__getitem__(name)
        except KeyError:
            return (_ADDED.get() or {})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*super().__iter__(), *(_ADDED.get() or {})]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __delitem__(self, name: str) -> None:
        added = _ADDED.get() or {}
        _ADDED.set({key: value for key, value in added.items() if key != name})
        if name not in added or name in self:
            super().__delitem__(name)


def add_variables(variables: Mapping[str, str]) -> None:
    """To `os.environ`, for this task and those that it starts. A child process has them if given `env=os.environ`."""
    os.environ.__class__ = _ContextEnviron  # The object stays, since `from os import environ` may already hold it.
    _ADDED.set(variables)
