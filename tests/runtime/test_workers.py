"""Worker groups on a real Ray, through the public interface."""

import contextlib
import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import treadle
from tests.processes import alive, descendants, eventually
from treadle.compat import glibc
from treadle.runtime.ray import _connect
from treadle.system.processes import Child


class Worker:
    def __init__(self, start=0):
        self.start = start

    def total(self, add=0):
        tensor = torch.tensor([self.start + add + dist.get_rank()], device="cpu")
        dist.all_reduce(tensor)
        return tensor.item()

    def pid(self):
        return os.getpid()

    def trouble(self, act):
        if dist.get_rank() == 1:
            act()
        return self.total()


@contextlib.contextmanager
def started(cluster, size=2, **options):
    with contextlib.closing(cluster.reserve(size).start(Worker, 10, role="demo", **options)) as group:
        yield group


def gloo_options():
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._threads = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], 5
    return options


def facts(_):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    backend = dist.group.WORLD._inner._get_backend(torch.device("cpu"))
    return [dist.get_rank(), *(int(os.environ[name]) for name in names), backend.options._threads]


@pytest.mark.slow
def test_two_groups_at_once_with_either_rendezvous_and_a_clean_end(cluster):
    with started(cluster, wait=False) as tcp, started(cluster, rendezvous="env", options=gloo_options) as env:
        assert tcp.ready().call("total") == [21, 21] and env.call("total", add=1) == [23, 23]
        assert env.run(facts) == [[0, 0, 2, 0, 2, 5], [1, 1, 2, 1, 2, 5]]
        pids = tcp.call("pid") + env.call("pid")
        sockets = [socket for child in psutil.Process().children(True) for socket in connections(child)]
        assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}
    eventually(lambda: not any(map(alive, pids)))
    with pytest.raises(treadle.RunError, match="demo group is closed"):
        tcp.call("total")


def connections(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections("inet")
    return []


@pytest.mark.slow
def test_a_users_files_can_be_imported_on_the_workers(cluster, tmp_path):
    (file := tmp_path / "mine.py").write_text("VALUE = 7")
    with treadle.Cluster(device="cpu", files=[file]) as joined:
        file.unlink()
        assert joined.reserve(1).start(Worker, backend=None).run(lambda _: __import__("mine").VALUE) == [7]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: 1 / 0, r"(?s)^demo rank 1 failed during trouble:.*ZeroDivisionError.*Still at work, demo rank 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"^demo rank 1 died during trouble"),
        pytest.param(
            lambda: os.kill(os.getpid(), signal.SIGSTOP), r"^demo rank 1 froze during trouble", marks=pytest.mark.slow
        ),
    ],
    ids=["raise", "kill", "freeze"],
)
def test_the_first_error_names_its_rank_and_phase(cluster, act, message):
    with started(cluster, silence=2) as group:
        pids = group.call("pid")
        with pytest.raises(treadle.RunError, match=message):
            group.call("trouble", act)
    eventually(lambda: not any(map(alive, pids)))


@pytest.mark.slow
def test_a_missed_deadline_shows_where_the_workers_are(cluster):
    def dawdle(_):
        time.sleep(600)

    message = r"(?s)did not finish dawdle within 1 seconds.*in dawdle"
    with started(cluster, 1, backend=None, timeout=1) as group, pytest.raises(treadle.RunError, match=message):
        group.run(dawdle)


@pytest.mark.slow
def test_a_failed_start_leaves_no_worker(cluster, tmp_path):
    def broken():
        (tmp_path / str(os.getpid())).touch()
        raise treadle.InputError("No such thing.")

    with pytest.raises(treadle.InputError, match=r"^No such thing\.$"):
        cluster.reserve(1).start(broken, backend=None)
    eventually(lambda: not alive(int(next(tmp_path.iterdir()).name)))


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "127.0.0.1:none"])
def test_an_address_that_is_no_cluster_is_refused(address):
    with pytest.raises(treadle.InputError, match=address):
        _connect(address)


def test_a_workers_children_end_with_it_although_ray_goes_on(cluster):
    """Ray kills a worker's own children outright, before they can clean up after theirs."""
    group = cluster.reserve(1).start(lambda: Child(["sh", "-c", "sleep 600 & sleep 601"]), backend=None)
    (worker,) = group.run(lambda _: os.getpid())

    def sleepers():
        return [pid for pid in descendants(worker) if psutil.Process(pid).name() == "sleep"]

    eventually(lambda: len(sleepers()) == 2)
    started = descendants(worker)
    group.close()
    eventually(lambda: not any(map(alive, started)), 10)


def tensor_is_in_the_kept_heap(_):
    glibc.keep_freed_memory()
    tensor = torch.empty(1 << 20, device="cpu")
    heaps = [it.addr.split("-") for it in psutil.Process().memory_maps(grouped=False) if it.path == "[heap]"]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in heaps)


@pytest.mark.skipif(not glibc.glibc(), reason="needs glibc")
def test_a_worker_on_a_cpu_keeps_freed_memory(cluster):
    with started(cluster, 1) as group:
        assert group.run(tensor_is_in_the_kept_heap) == [True]
