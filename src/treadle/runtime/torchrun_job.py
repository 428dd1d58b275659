"""How the processes of a torchrun job find each other. Rank 0 becomes the driver, and the others only run agents."""

import atexit
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar, NoReturn

from treadle.errors import InputError, RunError, summary
from treadle.runtime.torchrun_agent import ANSWER_SECONDS, AgentClient, Device, DeviceAgent
from treadle.system import imports, preemption
from treadle.system.processes import under_torchrun
from treadle.system.sockets import Endpoint, Listener, allow_many_connections

if TYPE_CHECKING:
    from torch.distributed import Store

MEET_SECONDS = 900  # Before that, a script may do anything, and torch may load from a network file system.
_TRY_SECONDS = 10
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Under torchrun, only rank 0 runs the block. The others exit once its process has, and fail if the block did."""
    if not under_torchrun():
        yield
        return
    job = Job.current = Job.current or _join()
    earlier = sys.exception()
    try:
        yield
        job.require_all()
    finally:
        job.status = 0 if sys.exception() is earlier else _status(sys.exception())


def _status(error: BaseException | None) -> int:
    if isinstance(error, SystemExit) and not error.code:
        return 0
    return 2 if isinstance(error, InputError) else 1


class Job:
    """The driver's view. It lasts as long as the process, which may make several runs."""

    current: ClassVar["Job | None"] = None

    def __init__(self, agents: list[AgentClient]) -> None:
        self.agents = agents  # By rank.
        self.status = 0
        atexit.register(self._leave)

    def host(self, agent: AgentClient) -> str:
        """The first node's own name may lead to loopback there, so it goes by where the last node sees it."""
        return agent.endpoint.host if agent.device.node else self.agents[-1].driver_host

    def require_all(self) -> None:
        for agent in self.agents:
            if agent.lost:
                raise RunError(f"{agent} has gone.")

    def drain(self) -> None:
        """Wait until the workers that were ended have gone."""
        wait([agent.ask(DeviceAgent.ping) for agent in self.agents], ANSWER_SECONDS)

    def _leave(self) -> None:
        status = self.status or int(hasattr(sys, "last_value"))  # Python sets that for an exception that nobody caught.
        wait([agent.ask(DeviceAgent.exit_with, status) for agent in self.agents], _TRY_SECONDS)
        for agent in self.agents:
            agent.outlive_python()


def _join() -> Job:
    with imports.without_gc():
        from treadle.accelerator.device import visible_gpus

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = Device(int(os.environ["GROUP_RANK"]), int(os.environ["LOCAL_RANK"]), visible_gpus())
    master = _LOOPBACK if int(os.environ["LOCAL_WORLD_SIZE"]) == size else os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        store = _store(master, port, rank)
        listener = Listener(_address_toward(master, port) if device.node else _LOOPBACK)
        store.set(f"treadle/{rank}", json.dumps(asdict(listener.endpoint)))
    except (OSError, RuntimeError) as error:
        raise RunError(f"Rank {rank} cannot reach torchrun's store at {master}:{port}. {summary(error)}") from None
    if rank:
        _serve_and_exit(rank, listener, device)
    threading.Thread(target=lambda: DeviceAgent(listener, device, MEET_SECONDS).serve(), daemon=True).start()
    allow_many_connections()
    preemption.allow_repeats()
    deadline = time.monotonic() + MEET_SECONDS
    return Job([_find(store, other, deadline) for other in range(size)])


def _store(host: str, port: int, rank: int) -> "Store":
    import torch.distributed as dist

    from treadle.runtime.process_groups import reach_store

    timeout = timedelta(seconds=MEET_SECONDS)
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # torchrun leaves it to us.
        return dist.TCPStore(host, port, is_master=True, timeout=timeout, wait_for_workers=False)
    return reach_store(host, port, timeout)


def _address_toward(host: str, port: int) -> str:
    with socket.create_connection((host, port), _TRY_SECONDS) as connection:
        return connection.getsockname()[0]


def _find(store: "Store", rank: int, deadline: float) -> AgentClient:
    """The store outlives a restart, so it may still name the agent before this one, which no longer answers."""
    key, problem = f"treadle/{rank}", "Every rank must run the same command."
    while time.monotonic() < deadline:
        if store.check([key]):
            endpoint = Endpoint(**json.loads(store.get(key)))
            try:
                return AgentClient(rank, endpoint, _TRY_SECONDS)
            except (OSError, EOFError) as error:
                problem = f"It does not answer at {endpoint.host}:{endpoint.port}. {summary(error)}"
        time.sleep(0.1)
    raise RunError(f"torchrun's rank {rank} has not joined after {MEET_SECONDS} seconds. {problem}")


def _serve_and_exit(rank: int, listener: Listener, device: Device) -> NoReturn:
    try:
        agent = DeviceAgent(listener, device, MEET_SECONDS)
    except OSError:
        raise RunError(f"torchrun's rank {rank} has not heard from rank 0 after {MEET_SECONDS} seconds.") from None
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, agent.pass_on_signal)
    status = agent.serve()
    if status is None and device.local_rank == 0:
        print("torchrun's rank 0 has gone, so this node stops.", file=sys.stderr)
    raise SystemExit(1 if status is None else status)
