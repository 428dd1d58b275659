"""A Ray of our own, which listens on loopback alone and asks nothing of the outside.

It starts in a supervised child, so all of Ray's processes end when ours does, however that ends.
"""

import contextlib
import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from treadle.compat.glibc import ONE_ARENA
from treadle.compat.ray import rereading_environment
from treadle.errors import RunError
from treadle.system.pool import ProcessError, WorkerProcess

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
        environment = os.environ | {"HOME": home} | (ONE_ARENA if on_cpu else {})
        head = WorkerProcess(__name__, pickle.dumps((home,)), "Ray", environment=environment)
        stack.callback(head.close)
        try:
            address = head.wait(head.loaded, START_SECONDS)
        except ProcessError as error:
            raise RunError(f"Ray did not start, and what it printed is above: {error}") from None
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


def load(home: str) -> tuple[None, str]:
    """In the child, which then takes no calls."""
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
    return None, context.address_info["gcs_address"]
