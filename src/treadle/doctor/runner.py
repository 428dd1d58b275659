"""Runs the checks in a child process, since a bad kernel can hang or spoil its process. A new child carries on."""

import importlib
import logging
import logging.handlers
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.errors import InputError
from treadle.system.pool import ProcessError, WorkerProcess


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """This machine lacks what the check needs."""


class Failed(Exception):
    """The check ran, and its result is wrong."""


def within(what: str, error: float, limit: float) -> str:
    if not error <= limit:
        raise Failed(f"{what} is {error:.2g}, and rounding explains {limit:g}")
    return f"{what} is {error:.1g}"


SECONDS = 300  # For one check.
TAIL = 2000  # Characters of a traceback, or of what a dead child printed.
Check = Callable[[Path], str]  # It is given a folder that all the checks share.


def run_checks(only: Sequence[str] = (), module: str = "treadle.doctor.checks") -> Iterator[Verdict]:
    """Of `module.CHECKS`, those whose names hold one of `only`."""
    names = ["starting"]  # Until a worker has listed them.
    done = 0
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        arguments = pickle.dumps((module, Path(folder), only))
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        while done < len(names):
            with (
                tempfile.TemporaryFile("w+", errors="replace") as output,
                closing(WorkerProcess(__name__, arguments, environment=environment, output=output.fileno())) as worker,
            ):
                name = "starting"
                try:
                    names = worker.wait(worker.loaded)
                    for name in names[done:]:
                        done += 1
                        verdict = worker.wait(worker.call(name), SECONDS)
                        yield verdict
                        if verdict.status == "failed":
                            break
                except ProcessError as error:
                    output.seek(0)
                    yield Verdict(name, "failed", f"{error}\n{output.read()[-TAIL:]}".strip())
                    if name == "starting":
                        return
    if not done:
        raise InputError(f"--only: no check has {' or '.join(only)} in its name. Run `treadle doctor` to see them all.")


def judge(name: str, check: Check, folder: Path) -> Verdict:
    """A fast path that falls back is still right, so only its note shows it. `runtime` relays workers' notes."""
    notes = logging.handlers.BufferingHandler(capacity=1000)
    notes.setLevel(logging.WARNING)
    loggers = [logging.getLogger(f"treadle.{package}") for package in ("accelerator", "model", "runtime")]
    for logger in loggers:
        logger.addHandler(notes)
    try:
        detail = check(folder)
        if notes.buffer:
            raise Failed(" ".join(dict.fromkeys(note.getMessage() for note in notes.buffer)))
        return Verdict(name, "passed", detail)
    except Skipped as reason:
        return Verdict(name, "skipped", str(reason))
    except (Failed, InputError) as reason:
        return Verdict(name, "failed", str(reason))
    except Exception as error:
        return Verdict(name, "failed", f"{type(error).__name__}\n{traceback.format_exc()[-TAIL:]}".strip())
    finally:
        for logger in loggers:
            logger.removeHandler(notes)


def load(module: str, folder: Path, only: Sequence[str]) -> tuple[Callable[[str], Verdict], list[str]]:
    try:
        checks = importlib.import_module(module).CHECKS
    except Exception:
        traceback.print_exc()  # All of it helps with a broken installation.
        raise
    names = [name for name in checks if not only or any(text.lower() in name.lower() for text in only)]
    return lambda name: judge(name, checks[name], folder), names
