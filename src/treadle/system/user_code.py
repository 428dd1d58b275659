"""What a user's function, class or file is made of, in a form that is the same in every process.

Nothing is imported or called. Installed libraries are not followed, and their objects count only by their type.
"""

import argparse
import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from treadle.system.files import MAX_DEPTH

_PLAIN = (str, bytes, numbers.Number, type(None), range, PurePath)


class UserCode:
    """From a function, a class or an object, or from `file.py:name` or `module:name`, all that it leads to."""

    def __init__(self, code: Any) -> None:
        self.source: dict[str, str] = {}  # By file, function or class, where Python still has it.
        self.functions: list[FunctionType] = []
        self._digests: defaultdict[str, set[str]] = defaultdict(set)
        self._seen: dict[int, tuple[Any, str]] = {}  # It holds each value, so that no other gets its id.
        self._files: set[Path] = set()
        self._package = str(code.__module__).partition(".")[0] if isinstance(code, FunctionType | type) else None
        if isinstance(code, str):
            if ":" in code and "://" not in code:
                self._read_reference(code.rpartition(":")[0])
        elif self._package != "treadle":
            self._digests[getattr(code, "__name__", type(code).__name__)].add(self._digest(code))

    @property
    def digests(self) -> dict[str, str]:
        """Of each file, function and variable. A variable's value is never kept, since it may be a secret."""
        return {name: _hash(sorted(digests)) for name, digests in self._digests.items()}

    def _read_reference(self, place: str) -> None:
        if place.endswith(".py"):
            file = Path(place).expanduser().resolve()
            self._read_file(file, file.parent)
        else:
            for root in (*map(Path, sys.path), Path.cwd()):
                with contextlib.suppress(OSError):  # Not every folder of the path can be read.
                    if files := _module_files(root, place):
                        self._read_file(files[0], root)
                        break

    def _read_file(self, file: Path, root: Path) -> None:
        """And those under `root` that it imports."""
        if file in self._files:
            return
        self._files.add(file)
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # Whoever imports it reports that.
            content, name = file.read_bytes(), str(file.relative_to(root))
            self.source[name] = content.decode(errors="replace")
            self._digests[name].add(_hash(content.splitlines()))
            for level, module in () if _is_installed(file) else _imports(ast.parse(content)):
                for imported in _module_files(file.parents[:level][-1] if level else root, module):
                    self._read_file(imported, root)

    def _digest(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, _PLAIN):
            return hex(value) if isinstance(value, int) else repr(value)  # Python refuses to print a long number.
        if id(value) not in self._seen and depth < MAX_DEPTH:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, _hash(self._contents(value, depth + 1))
        return self._seen.get(id(value), (value, "too deep"))[1]

    def _contents(self, value: Any, depth: int) -> list[str]:
        digest = functools.partial(self._digest, depth=depth)
        if isinstance(value, dict):
            return sorted(f"{digest(key)}: {digest(item)}" for key, item in value.items())
        if isinstance(value, set | frozenset):  # Its order differs in each process.
            return sorted(map(digest, value))
        if isinstance(value, list | tuple):
            return [*map(digest, value)]
        return [*map(digest, self._parts(value, depth))]

    def _parts(self, value: Any, depth: int) -> list[Any]:
        match value:
            case CodeType():  # Without its file and its lines, so that it can move.
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case FunctionType() if self._is_own(value.__globals__.get("__name__")):  # A decorator fakes `__module__`.
                self._follow_function(value, depth)
                return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__annotations__]
            case type() if self._is_own(value.__module__):
                self._keep_source(value)
                members = vars(value).items()
                return [value.__bases__, {name: it for name, it in members if _is_written(name, it)}]
            case ModuleType() if self._is_own(value.__name__) and vars(value).get("__file__"):
                self._read_reference(value.__name__)
                return [value.__name__]
            case FunctionType() | type() | ModuleType():
                return [value.__name__, vars(value).get("__wrapped__")]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case enum.Enum():
                return [value.name, value.value]
            case re.Pattern():
                return [value.pattern, value.flags]
        kind = type(value)
        if self._is_own(kind.__module__) or kind in (SimpleNamespace, argparse.Namespace):
            return [kind, object.__getstate__(value)]
        if (kind.__module__, kind.__name__) == ("numpy", "ndarray") and not value.dtype.hasobject:
            return [value.shape, hashlib.sha256(value.tobytes()).digest()]
        return [kind, inspect.getattr_static(value, "__wrapped__", None)]

    def _follow_function(self, function: FunctionType, depth: int) -> None:
        self.functions.append(function)
        self._keep_source(function)
        variables = {name: function.__globals__[name] for name in _globals_in(function) & function.__globals__.keys()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                variables[name] = cell.cell_contents
        for name in sorted(variables):
            if not name.startswith("__"):
                self._digests[name].add(self._digest(variables[name], depth))

    def _keep_source(self, code: FunctionType | type) -> None:
        with contextlib.suppress(Exception):  # An interactive session has none, and the file may have been edited.
            self.source.setdefault(code.__qualname__, inspect.getsource(code))

    def _is_own(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "treadle" or package in sys.builtin_module_names:
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        return package == self._package or not (file and _is_installed(Path(file)))


def words_in(function: FunctionType) -> set[str]:
    """The globals, attributes and strings that it mentions."""
    codes = _nested(function.__code__)
    return {word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)}


def _globals_in(function: FunctionType) -> set[str]:
    instructions = (it for code in _nested(function.__code__) for it in dis.get_instructions(code))
    return {it.argval for it in instructions if it.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_written(name: str, member: Any) -> bool:
    """False for what Python itself puts in a class, some of it only once the class has been used."""
    return not name.startswith("__") or isinstance(member, FunctionType)


def _is_installed(file: Path) -> bool:
    standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    return standard or "site-packages" in file.parts or "dist-packages" in file.parts


def _imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, after its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module or ""
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)


def _module_files(root: Path, module: str) -> list[Path]:
    path = root.joinpath(*module.split("."))
    return [file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()]


def _hash(parts: list[Any]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
