"""Runs a model's Python program under bubblewrap, within limits on its time, memory, processes and output."""

import contextlib
import marshal
import math
import os
import secrets
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from treadle.errors import InputError, RunError
from treadle.system import bubblewrap

_GUEST = (Path(__file__).parent / "guest/run_program.py").read_text()
_ENVIRONMENT = {
    "PATH": f"{Path(bubblewrap.PYTHON).parent}:/usr/bin:/bin",
    "LD_LIBRARY_PATH": bubblewrap.LIBRARIES,
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # Each thread and each arena reserves address space, which is what the limit on memory counts.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
}
_OPEN_FILES = 256
_RECEIPT_BYTES = 16
_TICK_SECONDS = 0.1
_KILL_SECONDS = 5


@dataclass(frozen=True)
class ProgramResult:
    stdout: str
    stderr: str
    status: int
    exceeded: str | None  # The limit for which it was killed: `seconds`, `memory_mb` or `output_kb`.
    finished: bool  # Whether the program, and then its test, ran to the last line.


@dataclass(frozen=True)
class Sandbox:
    """Each program gets a new one, with no network and none of the user's files or environment."""

    seconds: float = 5
    memory_mb: float = 1024
    processes: int = 16  # Threads count too.
    output_kb: float = 1024

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            kind, what = (int, "whole number") if name == "processes" else (int | float, "number")
            if isinstance(limit, bool) or not isinstance(limit, kind) or not 0 < limit < 1e9:
                raise InputError(f"`{name}` is {limit!r}, but should be a {what} above 0 and below a billion.")

    def check(self) -> None:
        """Refuse a machine with no sandbox, and limits within which no program can run."""
        try:
            Sandbox().run("")
        except RunError as error:
            raise bubblewrap.unavailable(str(error)) from None
        with contextlib.suppress(RunError):
            if self.run("bytearray(1 << 20)").finished:
                return
        raise InputError(f"Python cannot even start within the limits of {self}.")

    def run(self, program: str, stdin: str = "", test: str = "") -> ProgramResult:
        """`test` is code that runs after the program, with its variables."""
        confined, receipt = _is_confined(), secrets.token_bytes(_RECEIPT_BYTES)
        settings = (self._resource_limits(confined), bubblewrap.PACKAGES)
        parts: tuple[Any, ...] = (settings, receipt, test, ("program" if test else "__main__", program))
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(_file_of(b"".join(marshal.dumps(part) for part in parts)))
            folder = "/tmp" if confined else stack.enter_context(tempfile.TemporaryDirectory())
            ours, theirs = os.pipe()
            stack.callback(os.close, ours)
            report_end = stack.enter_context(os.fdopen(theirs, "wb"))
            python = [bubblewrap.PYTHON, "-SPBu", "-c", _GUEST, str(request.fileno()), str(theirs)]
            process = subprocess.Popen(
                [*bubblewrap.confinement(), *python] if confined else python,
                stdin=stack.enter_context(_file_of(stdin.encode(errors="replace"))),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(request.fileno(), theirs),
                cwd=folder,
                env={**_ENVIRONMENT, "HOME": folder},
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_kill, process)
            report_end.close()
            assert process.stdout and process.stderr
            outputs = {pipe: bytearray() for pipe in (process.stdout.fileno(), process.stderr.fileno(), ours)}
            exceeded = self._watch(process, outputs)
        *printed, report = outputs.values()
        stdout, stderr = (it[: math.ceil(self.output_kb * 1024)].decode(errors="replace") for it in printed)
        if not (report or exceeded):
            raise RunError(f"the sandbox did not start ({stderr.strip()[-300:] or process.returncode})")
        return ProgramResult(stdout, stderr, process.returncode, exceeded, not exceeded and report == b"+" + receipt)

    def _resource_limits(self, confined: bool) -> dict[str, int]:
        limits = {"RLIMIT_CORE": 0, "RLIMIT_FSIZE": bubblewrap.SCRATCH_BYTES, "RLIMIT_NOFILE": _OPEN_FILES}
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = int(self.memory_mb * 2**20)
        if confined:  # Elsewhere it would count all the user's processes.
            limits["RLIMIT_NPROC"] = self.processes + 1  # One is the guest's, which only waits.
        return limits

    def _watch(self, process: subprocess.Popen[bytes], outputs: dict[int, bytearray]) -> str | None:
        """Read its pipes until it ends, or exceeds a limit."""
        start = measured = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for pipe in outputs:
                selector.register(pipe, selectors.EVENT_READ)
            while True:
                if not selector.get_map():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_TICK_SECONDS)
                ended = process.poll() is not None
                ready = selector.select(_TICK_SECONDS if selector.get_map() and not ended else 0)
                if ended and not ready:
                    return None
                for key, _ in ready:
                    chunk = os.read(key.fd, 1 << 16)
                    outputs[key.fd] += chunk
                    if not chunk:
                        selector.unregister(key.fd)
                if sum(map(len, outputs.values())) > self.output_kb * 1024 + 1 + _RECEIPT_BYTES:
                    return "output_kb"
                if not ended and time.monotonic() - start > self.seconds:
                    return "seconds"
                if time.monotonic() - measured > _TICK_SECONDS:
                    measured = time.monotonic()
                    if _resident_bytes(process) > self.memory_mb * 2**20:
                        return "memory_mb"


def _is_confined() -> bool:
    setting = os.environ.get("TREADLE_SANDBOX") or "bubblewrap"
    if setting not in ("bubblewrap", "off"):
        raise InputError(f"TREADLE_SANDBOX is {setting!r}, but can only be `bubblewrap` or `off`.")
    return setting != "off"


@contextlib.contextmanager
def _file_of(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _tree(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(process.pid)
            return [first, *first.children(recursive=True)]
    return []


def _resident_bytes(process: subprocess.Popen[bytes]) -> int:
    """Of all its processes together. Linux limits only each one's."""
    total = 0
    for member in _tree(process):
        with contextlib.suppress(psutil.Error):
            total += member.memory_info().rss
    return total


def _kill(process: subprocess.Popen[bytes]) -> None:
    """bubblewrap goes last, so that it reaps the others."""
    for member in _tree(process):
        with contextlib.suppress(psutil.Error):
            if member.name() != "bwrap":
                member.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_KILL_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
