"""A Ray of our own, which listens on loopback alone and asks nothing of the outside.

This file runs as a supervised child, so all of Ray's processes end when ours does, however that ends.
"""

import contextlib
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from treadle.compat.glibc import ONE_ARENA
from treadle.compat.ray import rereading_environment
from treadle.errors import RunError
from treadle.system.processes import Child

START_SECONDS = 120
MARK = "treadle-private"  # A resource that only such a Ray has.
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray opens a socket toward a public address, to learn its own.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off://none",  # Or it reports that reporting is off.
}


@contextlib.contextmanager
def private_ray(on_cpu: bool) -> Iterator[str]:
    """Gives its address. Until the block ends, this process is set up to connect to it."""
    import ray  # noqa: F401  Now, so that the settings below do not become its defaults for good.

    with contextlib.ExitStack() as stack:
        # With a token of its own, other users of this machine cannot run code on it.
        stack.enter_context(_environment({**QUIET, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        stack.enter_context(rereading_environment())
        # Not under TMPDIR, which can be too long for the sockets that Ray puts in it.
        folder = tempfile.TemporaryDirectory(prefix="treadle-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
        home = stack.enter_context(folder)
        # Where this file is missing, Ray asks the clouds' metadata services where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ours, theirs = Pipe()
        with theirs, _environment(ONE_ARENA if on_cpu else {}):
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), home]
            stack.callback(Child(command, [theirs.fileno()]).kill)
        address = None
        with ours, contextlib.suppress(EOFError):
            address = ours.recv() if ours.poll(START_SECONDS) else None
        if address is None:
            raise RunError("Ray did not start. What it printed is above.")
        yield address


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _serve(connection: Connection, home: str) -> None:
    os.environ["HOME"] = home
    import ray

    context = ray.init(
        "local",
        num_cpus=2,  # Ray starts a worker for each. On a private Ray a device asks for next to none.
        resources={MARK: 1},
        object_store_memory=512 << 20,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="error",
        _temp_dir=home,
    )
    connection.send(context.address_info["gcs_address"])
    threading.Event().wait()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
