"""What Ray offers under private names only."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def rereading_environment() -> Iterator[None]:
    """Ray keeps the first values that it read of its token and of whether to stay on loopback."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        AuthenticationTokenLoader.instance().reset_cache()
