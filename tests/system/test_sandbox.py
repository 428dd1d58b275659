"""Each limit, as root and as an ordinary user. Every program here is bounded, and so harmless if its limit fails."""

import contextlib
import json
import os
import secrets
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.conftest import ROOT
from tests.processes import alive, descendants, eventually
from tests.sandboxes import needs_sandbox
from treadle import InputError, Sandbox
from treadle.system.sandbox import ProgramResult

DRIVER = """
import json, sys
from treadle import Sandbox
program, limits = json.loads(input())
print(json.dumps(vars(Sandbox(**limits).run(program))))
"""
USER = "54321"


class User:
    """Runs a sandbox from a process of that user's."""

    def __init__(self, prefix):
        self._command = [*prefix, sys.executable, "-c", DRIVER]

    def start(self, program, **limits):
        process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)
        with process.stdin:
            print(json.dumps([program, limits]), file=process.stdin)
        return process

    def run(self, program, **limits):
        with self.start(program, **limits) as process:
            return ProgramResult(**json.load(process.stdout))


def as_ordinary_user(*needed):
    """In a mount namespace in which root's private folders hold only what is needed."""
    command, closed = ["bwrap", "--dev-bind", "/", "/"], set()
    for path in needed:
        closed.update([it for it in Path(path).parents if not it.stat().st_mode & stat.S_IXOTH][-1:])
    command += [word for path in closed for word in ("--tmpfs", path)]
    command += [word for path in needed for word in ("--dir", Path(path).parent, "--bind", path, path)]
    return [*command, "setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"]


@pytest.fixture(params=[pytest.param(name, marks=needs_sandbox) for name in ("root", "ordinary")])
def user(request, tmp_path):
    if os.getuid() and request.param == "root":
        pytest.skip("needs root")
    tmp_path.chmod(0o777)  # So that only the sandbox keeps a program out.
    switch = request.param == "ordinary" and not os.getuid()
    return User(as_ordinary_user(sys.base_prefix, sys.prefix, ROOT, tmp_path) if switch else [])


def attempts(*statements):
    """A program that prints the number of each statement that the system allows."""
    tries = (f"try:\n {line}\n print({at})\nexcept OSError: pass" for at, line in enumerate(statements))
    return "\n".join(["import os, socket", *tries])


def test_it_has_no_network(user, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        lines = [f"socket.create_connection({server.getsockname()}, 2)"]
        for address in (f"\0treadle-{secrets.token_hex(8)}", str(tmp_path / "s")):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            lines.append(f"socket.socket(socket.AF_UNIX).connect({address!r})")
        (tmp_path / "s").chmod(0o777)
        assert user.run(attempts(*lines) + "\nprint(socket.if_nameindex())").stdout == "[(1, 'lo')]\n"
        monkeypatch.setenv("TREADLE_SANDBOX", "off")
        assert user.run(attempts(*lines)).stdout.split() == ["0", "1", "2"]


def test_it_has_none_of_the_users_files_or_environment(user, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("private")
    monkeypatch.setenv("A_SECRET", "private")
    program = attempts(f"open('{tmp_path}/secret')", f"open('{tmp_path}/new', 'w')", f"os.listdir('{ROOT}/tests')")
    result = user.run(program + "\nassert 'private' not in str(os.environ) and not os.path.exists('/proc')")
    assert (result.stdout, result.finished) == ("", True)
    monkeypatch.setenv("TREADLE_SANDBOX", "off")
    assert user.run(program).stdout.split() == ["0", "1", "2"]


def test_it_can_write_only_to_a_small_folder_of_its_own(user):
    program = """
import os, sys
folders = ["/", "/dev", "/usr/lib", *filter(os.path.exists, sys.path)]
assert len(folders) > 5 and all(os.statvfs(path).f_flag & os.ST_RDONLY for path in folders)
assert "kept" not in os.listdir()
try:
    for name in ("kept", "more"):
        with open(name, "wb") as file:
            file.truncate(40 << 20), os.posix_fallocate(file.fileno(), 0, 40 << 20)
except OSError as error:
    print(name, error.strerror)
"""
    assert [user.run(program).stdout for _ in range(2)] == ["more No space left on device\n"] * 2


def sleepers(mark):
    return [
        it.pid for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"] == ["sleep", mark] and alive(it.pid)
    ]


def leaving_a_child():
    mark = f"20.{secrets.randbelow(10**9)}"
    return mark, f"import subprocess, time\nsubprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n"


def test_its_time_is_limited_and_nothing_outlives_it(user):
    mark, program = leaving_a_child()
    start = time.monotonic()
    result = user.run(program + "print('begun'); time.sleep(20)", seconds=1)
    assert (result.stdout, result.exceeded, result.finished) == ("begun\n", "seconds", False)
    assert not sleepers(mark)
    assert user.run(program).finished and not sleepers(mark) and time.monotonic() - start < 15


def test_it_dies_with_its_caller(user):
    mark, program = leaving_a_child()
    with user.start(program + "time.sleep(20)", seconds=30) as process:
        parents = psutil.Process(eventually(lambda: sleepers(mark))[0]).parents()
        caller = next(it for it in parents if it.cmdline()[-1] == DRIVER)
        assert caller.pid in {process.pid, *descendants(process.pid)}
        caller.kill()
        eventually(lambda: not sleepers(mark), seconds=5)


def test_its_memory_is_limited_in_each_process_and_in_all(user):
    result = user.run("print(len(b'x' * (50 << 20))); b'x' * (200 << 20)", memory_mb=128)
    assert result.stdout == f"{50 << 20}\n" and result.stderr.endswith("MemoryError\n")
    together = "import os, time\nos.fork(); os.fork()\nheld = b'x' * (60 << 20)\ntime.sleep(4)"
    assert user.run(together, memory_mb=128).exceeded == "memory_mb"


def test_its_processes_are_limited_and_counted_apart_from_other_sandboxes(user):
    program = """
import os, time
for count in range(1, 20):
    try:
        if not os.fork():
            time.sleep(5); os._exit(0)
    except BlockingIOError:
        break
print(count); time.sleep(0.3)
"""
    for process in [user.start(program, processes=6) for _ in range(2)]:
        with process:
            assert json.load(process.stdout)["stdout"] == "6\n"


@pytest.mark.parametrize("stream", ["stdout", pytest.param("stderr", marks=pytest.mark.slow)])
def test_its_output_is_limited(user, stream):
    result = user.run(f"import sys\nfor _ in range(1000): sys.{stream}.write('x' * 1000)", output_kb=2)
    assert (getattr(result, stream), result.exceeded, result.finished) == ("x" * 2048, "output_kb", False)


@needs_sandbox
def test_an_ordinary_program_runs_as_usual_and_leaves_no_process():
    program = """
import multiprocessing, sys, packaging
def double(x): return 2 * x
if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(pool.map(double, input().split()))
    {}["missing"]
"""
    before = set(psutil.Process().children(recursive=True))
    result = Sandbox().run(program, "é b")
    assert (result.stdout, result.status, result.finished) == ("['éé', 'bb']\n", 1, False)
    assert result.stderr.splitlines()[1:] == ['  File "program.py", line 7, in <module>', "KeyError: 'missing'"]
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("broken", [False, True])
def test_with_no_sandbox_it_refuses_and_names_the_ways_on(broken, tmp_path, monkeypatch):
    for name in ("bwrap", "setpriv") * broken:
        (tmp_path / name).write_text("#!/bin/sh\necho No permissions >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "No permissions" if broken else "no `bwrap`"
    with pytest.raises(InputError, match=f"{cause}.*apt-get install bubblewrap.*TREADLE_SANDBOX=off"):
        Sandbox().check()
    monkeypatch.setenv("TREADLE_SANDBOX", "off")
    assert Sandbox(seconds=0.5).run("print(1); import time; time.sleep(20)").exceeded == "seconds"
    monkeypatch.setenv("TREADLE_SANDBOX", "of")
    with pytest.raises(InputError, match="TREADLE_SANDBOX is 'of'"):
        Sandbox().check()


@pytest.mark.parametrize("limits", [{"seconds": 0}, {"seconds": "5"}, {"processes": 1.5}, {"memory_mb": float("nan")}])
def test_a_limit_is_a_positive_number(limits):
    with pytest.raises(InputError, match=f"`{min(limits)}` is"):
        Sandbox(**limits)
