"""A Ray of our own, which listens on loopback alone and asks nothing of the outside.

It starts in a supervised child, so all of Ray's processes end when ours does, however that ends.
"""

import contextlib
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path

import psutil

from treadle.compat.glibc import ONE_ARENA
from treadle.compat.ray import PATIENT, lift_start_limits, rereading_environment
from treadle.errors import RunError
from treadle.system.pool import ProcessError, WorkerProcess

STALL_SECONDS = 120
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
        environment = PATIENT | os.environ | {"HOME": home} | (ONE_ARENA if on_cpu else {})
        head = WorkerProcess(__name__, pickle.dumps(()), "Ray", environment=environment)
        stack.callback(head.close)
        try:
            pid = head.wait(head.loaded)
            address = _wait_while_progressing(head.call(home), lambda: _megabytes(pid))
        except ProcessError as error:
            raise RunError(f"Ray did not start, and what it printed is above: {error}") from None
        yield address


def _wait_while_progressing(address: Future[str], megabytes: Callable[[], int]) -> str:
    """Programs that load keep reaching new sizes. CPU time would not do: those that wait for a stuck one use it too."""
    seen = set()
    stalled = 0
    while wait([address], timeout=1).not_done:
        size = megabytes()
        stalled = stalled + 1 if size in seen else 0
        seen.add(size)
        if stalled == STALL_SECONDS:
            raise ProcessError(f"it made no progress for {STALL_SECONDS} seconds.")
    return address.result()


def _megabytes(pid: int) -> int:
    """The memory of a process and of all that it started."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) >> 20
    return 0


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


def load() -> tuple[Callable[[str], str], int]:
    """In the child. Ray starts in a call, since loading has a fixed deadline."""
    return _start, os.getpid()


def _start(home: str) -> str:
    import ray

    lift_start_limits()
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
    return str(context.address_info["gcs_address"])
