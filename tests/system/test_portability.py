"""Whatever is Linux-only or x86-only has a fallback."""

import platform
import subprocess
import sys

import pytest
import torch

from tests.processes import alive, eventually
from treadle import InputError
from treadle.accelerator import matmul
from treadle.compat import glibc
from treadle.system import processes


def test_without_glibc_the_allocator_is_left_alone(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(glibc.ctypes, "CDLL", None)
    assert not glibc.keep_freed_memory()
    glibc.return_freed_memory()


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TREADLE_MATMUL", raising=False)
    monkeypatch.setattr(matmul, "choice", matmul.choice.__wrapped__)
    return matmul.choice


def test_without_onednn_torch_multiplies(choose, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert choose() == "default"
    assert matmul.product(torch.ones(2, 3), torch.ones(1, 3)).tolist() == [[3], [3]]
    monkeypatch.setenv("TREADLE_MATMUL", "onednn")
    with pytest.raises(InputError, match="this machine offers: default"):
        choose()


def test_the_library_is_measured_once_for_a_machine(choose, monkeypatch, tmp_path):
    monkeypatch.setattr(matmul, "_has_onednn", lambda: True)
    monkeypatch.setattr(matmul, "_measure", iter(["onednn", "default"]).__next__)
    assert [choose(), choose()] == ["onednn", "onednn"]
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/unwritable")
    assert choose() == "default"


@pytest.mark.parametrize(("system", "detach"), [("darwin", False), ("linux", False), ("linux", True)])
def test_a_keeper_kills_orphans_too(system, detach, tmp_path):
    if detach and sys.platform != "linux":
        pytest.skip("only Linux can follow an orphan that leaves its process group")
    orphan = f"import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session={detach}).pid)"
    command = ["sh", "-c", f'"$0" -c "$1" > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; sleep 600']
    pretend = "" if system == "linux" else f"sys.platform = {system!r};"
    supervisor = f"import sys; from {processes.__name__} import _supervise; {pretend} _supervise(sys.argv[1:], [])"
    with subprocess.Popen([sys.executable, "-c", supervisor, *command, sys.executable, orphan], stdin=subprocess.PIPE):
        eventually((tmp_path / "pid").exists)
        pid = int((tmp_path / "pid").read_text())
        assert alive(pid)
    eventually(lambda: not alive(pid), seconds=10)
