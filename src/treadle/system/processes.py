"""Child processes that leave nothing behind, even when their parent is killed.

Each command runs under a supervisor, which is this file run as a program. The supervisor holds one end of a pipe and
its parent the other. When the pipe closes, on purpose or because the parent died, the supervisor kills the command and
all that it started. A thread inside the command could not do that: code stuck in C never lets it run.

The supervisor forks once, and its first process only waits. Ray sends SIGKILL to the children of a worker that it ends,
which takes the first process and leaves the second to clean up.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class Child:
    """A command and its whole process tree. What it prints goes to `output`, which is our standard error."""

    def __init__(
        self,
        command: Sequence[str],
        pass_fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        output: int = 2,
    ) -> None:
        # In its own session, the supervisor outlives a signal sent to our process group, and so can clean up after it.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", __file__, ",".join(map(str, pass_fds)), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=pass_fds,
            start_new_session=True,
        )

    @property
    def status(self) -> int | None:
        """None while the command runs."""
        return self._supervisor.poll()

    @property
    def stopped(self) -> bool:
        """Whether a signal has frozen the command."""
        with contextlib.suppress(psutil.Error):
            commands = (it for second in psutil.Process(self._supervisor.pid).children() for it in second.children())
            return any(command.status() == psutil.STATUS_STOPPED for command in commands)
        return False

    def kill(self) -> int:
        """Returns the command's exit status, which is 128 plus the number of a signal that ended it."""
        assert self._supervisor.stdin is not None
        # Closing alone would not do: a process that the user forked may hold a copy of the pipe.
        with contextlib.suppress(BrokenPipeError, ValueError), self._supervisor.stdin as pipe:
            pipe.write(b"!")
        try:
            return self._supervisor.wait(_KILL_SECONDS)
        except subprocess.TimeoutExpired:
            self._supervisor.kill()
            return self._supervisor.wait(_KILL_SECONDS)


def _supervise(command: Sequence[str], fds: Sequence[int]) -> int:
    parent = os.getppid()
    first = psutil.Process()
    second = os.fork()
    if not second:
        if sys.platform == "linux":  # Orphans become our children. Elsewhere, one that also leaves its group escapes.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler may send it to every process, and then wait.
    for fd in fds:
        os.close(fd)
    if second:
        return os.waitstatus_to_exitcode(os.waitpid(second, 0)[1])
    with contextlib.suppress(psutil.Error):
        while process.poll() is None and (os.getppid(), first.ppid()) == (first.pid, parent):
            if select.select([0], [], [], 0.2)[0]:
                break
    return _end(process)


def _end(process: subprocess.Popen[bytes]) -> int:
    descendants = psutil.Process().children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    status = process.wait()
    descendants += psutil.Process().children(recursive=True)
    while descendants:
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        psutil.wait_procs(descendants, timeout=1)
        descendants = psutil.Process().children(recursive=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[2:], [int(fd) for fd in sys.argv[1].split(",") if fd]))
