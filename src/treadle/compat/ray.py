"""What Ray offers under private names only."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterator

# Ray gives each part of its start 30 or 60 seconds, however busy the machine. With an hour, our deadlines come first.
PATIENT = {
    "RAY_gcs_server_port_wait_time_s": "3600",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "3600",
    "RAY_worker_register_timeout_seconds": "3600",
    "RAY_agent_register_timeout_ms": "3600000",
}
_UNUSED_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")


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


def lift_start_limits() -> None:
    """The two limits that no variable sets, for a Ray that this process starts."""
    from ray._private import node, services
    from ray._raylet import persist_port

    class PatientNode(node.Node):  # type: ignore[misc]
        def start_ray_processes(self) -> None:
            # The raylet aborts if an agent takes more than 15 seconds to name its port.
            self._ray_params.runtime_env_agent_port = _reserve_port()
            for name in _UNUSED_PORTS:
                persist_port(self._session_dir, self.node_id, name, -1)  # As an agent says that it has none.
            super().start_ray_processes()
            # Once this returns, the raylet has 30 seconds to register.
            (raylet,) = self.all_processes["raylet"]
            while raylet.process.poll() is None:
                with contextlib.suppress(RuntimeError):
                    services.get_node(self.gcs_address, self.node_id)
                    return
                time.sleep(0.1)

    node.Node = PatientNode


def _reserve_port() -> int:
    """While this process lives, the system gives it to no one who asks for any free port. Nothing listens on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1" if sys.platform == "linux" else "", 0))  # BSD shares a port only with a wildcard.
    port: int = holder.getsockname()[1]
    holder.detach()
    return port
