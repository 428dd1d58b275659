"""Two nodes that share nothing but a virtual cable and the file system: `python two_nodes.py HIDDEN COMMAND...`.

Run it in namespaces of its own, so that nothing can reach outside and everything ends with it. The command runs on the
first node, and `on-other COMMAND...` runs one on the second, which sees an empty folder in place of HIDDEN.
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import eventually
from treadle.runtime.private_ray import QUIET

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
NAMES = {HEAD: "first", OTHER: "second"}
# Slurm needs to be the real root, so root does without a user namespace.
ISOLATED = [
    "unshare",
    *["--map-root-user"] * bool(os.getuid()),
    "--net",
    "--uts",
    "--pid",
    "--mount-proc",
    "--kill-child",
]

# A sitecustomize.py. Whatever it is told, `ray start` opens a socket toward a public address to learn its own, and
# falls back on the host's name. This goes straight to the name.
OWN_ADDRESS = """
import importlib.machinery, socket, sys

class Finder:
    def find_spec(name, path, target=None):
        if name == "ray._common.network_utils":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            load = spec.loader.exec_module

            def patched(module):
                load(module)
                module.node_ip_address_from_perspective = lambda *_: socket.gethostbyname(socket.gethostname())

            spec.loader.exec_module = patched
            return spec

sys.meta_path.insert(0, Finder)
"""


def shell(script, *arguments, inside=()):
    subprocess.run([*inside, "sh", "-ec", script, "sh", *arguments], check=True)


def name_nodes(home):
    """In a hosts file, with no name server to ask."""
    hosts = {"127.0.0.1": "localhost", "::1": "localhost"} | NAMES
    hosts |= {f"::ffff:{address}": f"{name}-mapped" for address, name in hosts.items() if "." in address}
    files = {"hosts": "".join(f"{address} {name}\n" for address, name in hosts.items())}
    files["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files\n"
    for name, text in files.items():
        (home / name).write_text(text)
        shell('mount --bind "$1" "$2"', home / name, f"/etc/{name}")


def main(hidden, *command):
    assert os.getpid() == 1, "This needs namespaces of its own."
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(QUIET, HOME=folder, RAY_TMPDIR=folder, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
        os.environ.update(PATH=f"{home}:{Path(sys.executable).parent}:{os.environ['PATH']}")
        for name in ("GLOO_SOCKET_IFNAME", "RAY_ADDRESS", "RAY_AUTH_TOKEN"):  # They are of the world outside.
            os.environ.pop(name, None)
        (home / "sitecustomize.py").write_text(OWN_ADDRESS)
        os.environ["PYTHONPATH"] += f"{os.pathsep}{home}"
        name_nodes(home)
        node = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "infinity"]).pid
        eventually(lambda: Path(f"/proc/{node}/comm").read_text() == "sleep\n")
        inside = ["nsenter", f"--target={node}", "--net", "--uts", "--mount", "--preserve-credentials"]
        (home / "on-other").write_text(f'#!/bin/sh\nexec {shlex.join(inside)} env -C "$PWD" "$@"\n')
        (home / "on-other").chmod(0o755)
        shell(f"ip link add cable type veth peer name cable netns {node}")
        for address, where in ((HEAD, ()), (OTHER, inside)):
            shell(f"ip link set lo up; ip address add {address}/24 dev cable; ip link set cable up", inside=where)
            shell(f"hostname {NAMES[address]}", inside=where)
        assert socket.getfqdn() == NAMES[HEAD]
        shell('mount -t tmpfs none /dev/shm; mount -t tmpfs none "$1"', hidden, inside=inside)
        started = subprocess.Popen(command)
        while (ended := os.wait())[0] != started.pid:  # Orphans are ours to reap.
            pass
        return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
