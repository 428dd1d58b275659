"""The built-in reward `code`: the share of a row's tests that the reply's program passes, each in a new sandbox."""

import ast
import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from treadle.errors import InputError, at_line, suggest
from treadle.records import Prompt
from treadle.rewards.styles import columns_of
from treadle.system.sandbox import Sandbox

_BLOCK = re.compile(r"(`{3,}+)[ \t]*+([^\s`]*+)[^\n`]*+\n(.*?)(?:(?<!`)\1`*+(?=[ \t\r]*+(?:\n|\Z|</))|\Z)", re.DOTALL)
_PYTHON = ("py", "python", "python3")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)
_FORMS = "`tests` should be a list of assertions, or of objects with the texts `input` and `output`"


@dataclass(frozen=True)
class ExpectedOutput:
    input: str
    output: str


class CodeReward:
    def __init__(self, **limits: Any) -> None:
        known = [field.name for field in fields(Sandbox)]
        if unknown := limits.keys() - known:
            raise InputError(f"its args name `{min(unknown)}`, which is no limit. {suggest(min(unknown), known)}")
        self._sandbox = Sandbox(**limits)
        self._sandbox.check()

    def __call__(self, reply: str, tests: Any) -> float | None:
        program, cases = program_in(reply), read_tests(tests)
        if not cases:
            return None
        return sum(self._passes(program, case) for case in cases) / len(cases) if program.strip() else 0

    def _passes(self, program: str, test: str | ExpectedOutput) -> bool:
        if isinstance(test, str):
            return self._sandbox.run(program, test=test).finished
        result = self._sandbox.run(program, test.input)
        return not (result.status or result.exceeded) and _lines(result.stdout) == _lines(test.output)


def program_in(reply: str) -> str:
    """The last block that is marked as Python, or else the last with no language, or else the whole reply."""
    blocks = [(language.lower(), code) for _, language, code in _BLOCK.findall(reply)]
    marked = [code for language, code in blocks if language in _PYTHON]
    bare = [code for language, code in blocks if not language]
    return textwrap.dedent((marked or bare or [reply])[-1].replace("\r\n", "\n"))


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


def check_tests(prompts: Sequence[Prompt]) -> None:
    """Refuse a test that no program can pass, or that any would."""
    found = False
    for prompt in prompts:
        with at_line(prompt.file, prompt.line):
            for test in read_tests(columns_of(prompt.row).get("tests")):
                found = True
                if isinstance(test, str):
                    _check_assertion(test)
    if not found:
        raise InputError(f"{prompts[0].file}: the reward `code` needs tests, but no row has any. {_FORMS}.")


def _check_assertion(test: str) -> None:
    try:
        statements = ast.parse(test).body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"the test {test!r:.100} is not Python: {error}.") from None
    values = [it for it in statements if isinstance(it, ast.Expr) and not isinstance(it.value, ast.Call)]
    if all(isinstance(it, _DEFINITIONS) or it in values for it in statements):
        raise InputError(f"the test {test!r:.100} checks nothing. It needs an `assert`, or a call of its function.")


def read_tests(tests: Any) -> list[str | ExpectedOutput]:
    """From a row's column, which a table may hold as JSON text."""
    if tests is None or tests == "":
        return []
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        try:
            tests = json.loads(tests)
        except (ValueError, RecursionError) as error:
            raise InputError(f"`tests` starts like JSON, but is not: {error}.") from None
    match tests:
        case {"inputs": [*inputs], "outputs": [*outputs], **rest} if not rest.get("fn_name"):
            if len(inputs) != len(outputs):
                raise InputError(f"`tests` has {len(inputs)} inputs and {len(outputs)} outputs.")
            tests = list(zip(inputs, outputs, strict=True))
    return [_read_test(test) for test in (tests if isinstance(tests, list | tuple) else [tests])]


def _read_test(test: Any) -> str | ExpectedOutput:
    match test:
        case str():
            return test
        case {"input": str(given), "output": str(wanted)} | [str(given), str(wanted)]:
            return ExpectedOutput(given, wanted)
    raise InputError(f"{_FORMS}, but it holds {test!r:.100}.")
