"""Runs the checks in a child process, since a bad kernel can hang or spoil its process. A new child carries on."""

import importlib
import logging
import logging.handlers
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from treadle.errors import InputError
from treadle.system.processes import Child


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
    done, finished = 0, False
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        while not finished:
            for verdict in _from_one_child([module, folder, str(done), *only]):
                if finished := verdict is None:
                    break
                done += 1
                finished = verdict.name == "starting"
                yield verdict
    if not done:
        raise InputError(f"--only: no check has {' or '.join(only)} in its name. Run `treadle doctor` to see them all.")


def _from_one_child(arguments: Sequence[str]) -> Iterator[Verdict | None]:
    """None comes after the last check."""
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile("w+", errors="replace") as output:
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *arguments]
            child = Child(command, [theirs.fileno()], os.environ | {"HF_HUB_OFFLINE": "1"}, output.fileno())
        name = "starting"
        try:
            while ours.poll(SECONDS):
                if isinstance(message := ours.recv(), str):
                    name = message
                    continue
                yield message
                if message and message.status == "failed":
                    return
            problem = f"it did not finish within {SECONDS} seconds"
        except EOFError:
            problem = f"its process died, with exit status {child.kill()}"
        finally:
            child.kill()
        output.seek(0)
        yield Verdict(name, "failed", f"{problem}\n{output.read()[-TAIL:]}".strip())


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


def _serve(descriptor: str, module: str, folder: str, done: str, *only: str) -> None:
    parent, checks = Connection(int(descriptor)), importlib.import_module(module).CHECKS
    names = [name for name in checks if not only or any(text.lower() in name.lower() for text in only)]
    for name in names[int(done) :]:
        parent.send(name)
        parent.send(judge(name, checks[name], Path(folder)))
    parent.send(None)
    parent.poll(SECONDS)  # The parent ends this process.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
