"""The command line that has bubblewrap confine this Python: what it can see, and as whom it runs."""

import os
import shutil
import site
import sys
from pathlib import Path

from treadle.errors import Unavailable

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
LIBRARIES = os.path.realpath(Path(sys.base_prefix, sys.platlibdir))
PACKAGES = [os.path.realpath(folder) for folder in site.getsitepackages()]
SCRATCH_BYTES = 64 << 20
# Not all of /usr, nor all of Python's prefix: people keep their own files in both.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_NOBODY = "65534"
# With a first process of ours, bubblewrap waits for it. Its own would be left for another process to reap.
_MORTAL = ("--die-with-parent", "--as-pid-1")


def unavailable(reason: str) -> Unavailable:
    return Unavailable(
        f"the model's code needs a sandbox, and {reason}. Install bubblewrap 0.8 or later "
        "(`apt-get install bubblewrap`), on a Linux that allows user namespaces. "
        "To run that code with all your rights instead, set TREADLE_SANDBOX=off."
    )


def confinement() -> list[str]:
    """What goes before a command."""
    bwrap = _installed("bwrap")
    visible = _read_only(*_SYSTEM, PYTHON, LIBRARIES, *PACKAGES)
    scratch = [word for path in ("/tmp", "/dev/shm") for word in ("--size", str(SCRATCH_BYTES), "--tmpfs", path)]
    command = [bwrap, *_MORTAL, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--new-session", "--hostname", "sandbox", "--dev", "/dev", *scratch, *visible]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    if not _is_root():
        return command
    # Linux does not limit root's processes, so root becomes nobody. But nobody may have no way to a Python in /root,
    # so an outer bubblewrap first lays out the same folders. Its shell stays root's, for our death to reach it.
    setpriv = _installed("setpriv")
    outer = [bwrap, *_MORTAL, "--unshare-pid", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *visible]
    outer += [*_read_only(bwrap, setpriv), "/bin/sh", "-c", '"$@"; exit', "sh"]
    return [*outer, setpriv, "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", *command]


def _read_only(*paths: str) -> list[str]:
    """The folders on the way are made first, since those that bubblewrap adds itself are closed to other users."""
    parents = sorted({str(parent) for path in paths for parent in Path(path).parents[:-1]})
    folders = [word for parent in parents for word in ("--dir", parent)]
    return folders + [word for path in paths for word in ("--ro-bind-try", path, path)]


def _installed(program: str) -> str:
    if not (found := shutil.which(program)):
        raise unavailable(f"there is no `{program}` on the PATH")
    return os.path.realpath(found)


def _is_root() -> bool:
    """The root of a rootless container is an ordinary user to Linux."""
    ids = Path("/proc/self/uid_map")
    return os.getuid() == 0 and (not ids.exists() or ids.read_text().split()[:2] == ["0", "0"])
