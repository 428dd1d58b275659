"""Two Ray nodes that share nothing but a virtual cable and the file system: `python two_nodes.py HIDDEN COMMAND...`.

Run it in network and PID namespaces of its own, so that nothing can reach outside and everything ends with it. The
command runs on the first node. The second sees an empty folder in place of HIDDEN.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import eventually
from treadle.runtime.private_ray import QUIET

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
RAY = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=2", "--object-store-memory=200000000"]


def shell(script, *arguments, inside=()):
    subprocess.run([*inside, "sh", "-ec", script, "sh", *arguments], check=True)


def main(hidden, *command):
    assert os.getpid() == 1, "This needs namespaces of its own."
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(QUIET, HOME=home, RAY_TMPDIR=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # It would name an interface outside these namespaces.
        node = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"]).pid
        eventually(lambda: Path(f"/proc/{node}/comm").read_text() == "sleep\n")
        inside = ["nsenter", f"--target={node}", "--net", "--mount", "--preserve-credentials"]
        shell(f"ip link add cable type veth peer name cable netns {node}")
        for address, where in ((HEAD, ()), (OTHER, inside)):
            shell(f"ip link set lo up; ip address add {address}/24 dev cable; ip link set cable up", inside=where)
        shell('mount -t tmpfs none /dev/shm; mount -t tmpfs none "$1"', hidden, inside=inside)
        subprocess.run([*RAY, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"], check=True)
        subprocess.run([*inside, *RAY, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"], check=True)
        return subprocess.run(command, env=os.environ | {"RAY_ADDRESS": f"{HEAD}:6379"}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
