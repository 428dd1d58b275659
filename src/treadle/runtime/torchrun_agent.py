"""Each of torchrun's processes stands for one device, and runs an agent that starts and ends the workers on it.

A process can be in only one default process group, so the roles that share a device each get a child. The child talks
to the driver itself, over a connection that the agent accepts and hands on. `AgentClient` is the driver's side.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from treadle.errors import RunError
from treadle.system import preemption
from treadle.system.pool import start_worker
from treadle.system.processes import Child
from treadle.system.sockets import Endpoint, Listener

log = logging.getLogger(__name__)

ANSWER_SECONDS = 120  # Ending a worker that holds much memory takes a while.
_TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "ROLE_RANK", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE")  # Not a worker's group.
_SIGNALLED = "signalled"


@dataclass(frozen=True)
class Device:
    """What an agent says of itself."""

    node: int
    local_rank: int
    gpus: tuple[str, ...]  # All that it sees, as the variable of visible devices names them.


class DeviceAgent:
    def __init__(self, listener: Listener, device: Device, seconds: float) -> None:
        """Waits for the driver."""
        self._listener = listener
        self._driver = Connection(listener.accept(seconds).detach())
        self._driver.send(device)
        self._children: dict[int, Child] = {}
        self._status: int | None = None

    def serve(self) -> int | None:
        """Until the driver's process ends. Returns the status that it gave to exit with, if it gave one."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                method, arguments = self._driver.recv()
                self._driver.send(method(self, *arguments))
        for number in list(self._children):
            self.kill(number)
        return self._status

    def pass_on_signal(self, *_: object) -> None:
        """A handler for SIGTERM and SIGINT. The workers must live until the driver has saved."""
        with contextlib.suppress(OSError):
            self._driver.send(_SIGNALLED)

    def start(self, number: int, module: str, defaults: Mapping[str, str]) -> None:
        own = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUNS)}
        with self._listener.accept(ANSWER_SECONDS) as connection:
            self._children[number] = start_worker(module, connection.fileno(), environment={**defaults, **own})

    def kill(self, number: int) -> int:
        return self._children.pop(number).kill()

    def exit_with(self, status: int) -> None:
        self._status = status

    def ping(self) -> None:
        pass


class AgentClient:
    """An agent answers requests in order, so a new worker starts only once those that were ended have gone."""

    def __init__(self, rank: int, endpoint: Endpoint, seconds: float) -> None:
        self.rank = rank
        self.endpoint = endpoint
        self.lost = False
        self._socket = endpoint.connect(seconds)
        self.driver_host: str = self._socket.getsockname()[0]  # The address at which it sees this node.
        self._connection = Connection(os.dup(self._socket.fileno()))
        self.device: Device = self._connection.recv()
        self._numbers = itertools.count()
        self._answers: deque[Future[Any]] = deque()
        self._sending = threading.Lock()
        self._starting = threading.Lock()
        threading.Thread(target=self._read, name="treadle-agent-client", daemon=True).start()

    def __str__(self) -> str:
        return f"torchrun's rank {self.rank}, on {self.endpoint.host},"

    def ask(self, method: Any, *arguments: Any) -> Future[Any]:
        """A method of `DeviceAgent`. The result is None if the agent has gone."""
        answer = Future[Any]()
        with self._sending, contextlib.suppress(OSError):
            if self.lost:
                answer.set_result(None)
            else:
                self._answers.append(answer)
                self._connection.send((method, arguments))
        return answer

    def start(self, module: str, defaults: Mapping[str, str]) -> "RemoteChild":
        """A worker of `system/pool.py`. The variables of the agent's own shell win over the `defaults`."""
        with self._starting:
            number = next(self._numbers)
            self.ask(DeviceAgent.start, number, module, defaults)
            try:
                return RemoteChild(self, number, self.endpoint.connect(ANSWER_SECONDS))
            except OSError as error:
                raise RunError(f"{self} does not start a worker: {error}") from None

    def outlive_python(self) -> None:
        """Keep the connection open until this process has gone. torchrun then names this rank as the first to fail."""
        self._socket.detach()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (message := self._connection.recv()) == _SIGNALLED:
                    preemption.ask()
                else:
                    self._answers.popleft().set_result(message)
        log.warning(f"{self} has gone, so this run stops. With --max-restarts, torchrun starts it again.")
        preemption.ask()
        with self._sending:
            self.lost = True
            while self._answers:
                self._answers.popleft().set_result(None)


class RemoteChild:
    """In the place of a `Child`, for one that an agent started."""

    stopped = False  # A frozen worker is found by its silence.

    def __init__(self, agent: AgentClient, number: int, connection: socket.socket) -> None:
        self.connection = Connection(os.dup(connection.fileno()))
        self._agent = agent
        self._number = number
        self._socket = connection
        self._lock = threading.Lock()
        self._status: Future[int | None] | None = None

    def end(self) -> Future[int | None]:
        """`kill`, without waiting. Whoever reads or writes the connection stops at once, even if the node has gone."""
        with self._lock:
            if self._status is None:
                self._status = self._agent.ask(DeviceAgent.kill, self._number)
                with contextlib.suppress(OSError), self._socket:
                    self._socket.shutdown(socket.SHUT_RDWR)
            return self._status

    def kill(self) -> int | None:
        status = self.end()
        return status.result() if wait([status], ANSWER_SECONDS).done else None
