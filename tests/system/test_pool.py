"""Workers and their pool, on real processes. This file is also the module that they load."""

import asyncio
import os
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.processes import alive, descendants, eventually
from treadle.system import pool
from treadle.system.imports import pickled
from treadle.system.pool import CallFailed, LoadFailed, ProcessLost, ProcessPool, TimedOut, WorkerProcess


def load(make_handler):
    return make_handler(), os.getpid()


def worker_of(handler, **options):
    return closing(WorkerProcess(__name__, pickled((lambda: handler,)), **options))


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    processes = descendants()
    files = psutil.Process().num_fds()
    yield
    assert descendants() <= processes
    eventually(lambda: psutil.Process().num_fds() <= files)


def test_a_plain_handler_runs_on_the_main_thread_and_outlives_its_errors():
    def divide(number):
        return 1 / number, threading.current_thread().name

    with worker_of(divide) as worker:
        with pytest.raises(CallFailed, match=r"(?s)in divide.*ZeroDivisionError") as error:
            worker.wait(worker.call(0))
        assert str(error.value).count("File ") == 1
        assert worker.wait(worker.call(2)) == (0.5, "MainThread")


def test_coroutines_overlap_and_can_be_cancelled():
    async def sleep(seconds):
        return await asyncio.sleep(seconds, seconds)

    with worker_of(sleep) as worker:
        endless = worker.call(1000)
        assert worker.wait(worker.call(0), 30) == 0
        worker.cancel(endless)
        with pytest.raises(CallFailed, match="CancelledError"):
            worker.wait(endless, 30)
        assert worker.retired


@pytest.mark.parametrize(
    ("handler", "kind", "message"),
    [
        (lambda: os._exit(3), ProcessLost, "died, with exit status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), ProcessLost, "froze"),
        (lambda: time.sleep(1000), TimedOut, "within 2 seconds"),
    ],
)
def test_the_end_of_a_worker_fails_its_calls_and_later_ones(handler, kind, message):
    with worker_of(handler) as worker:
        pid = worker.wait(worker.loaded)
        for _ in range(2):
            with pytest.raises(kind, match=message):
                worker.wait(worker.call(), 2)
        assert not alive(pid)


def test_heartbeats_tell_slow_from_frozen_and_a_send_never_blocks():
    with worker_of(lambda _: time.sleep(3), heartbeats=True) as worker:
        worker.wait(worker.call(b""), silence=1.5)
        os.kill(worker.loaded.result(), signal.SIGSTOP)
        call = worker.call(bytes(10_000_000))
        with pytest.raises(ProcessLost, match="froze"):
            worker.wait(call, silence=1.5)


@pytest.mark.parametrize(
    ("make_handler", "seconds", "message"),
    [
        (lambda: 1 / 0, 60, r"test_pool.py:\d+ with ZeroDivisionError"),
        (lambda: time.sleep(1000), 1, "did not load within 1 seconds"),
    ],
)
def test_a_load_that_fails_or_hangs(make_handler, seconds, message, monkeypatch):
    monkeypatch.setattr(pool, "LOAD_SECONDS", seconds)
    with closing(WorkerProcess(__name__, pickled((make_handler,)))) as worker, pytest.raises(LoadFailed, match=message):
        worker.wait(worker.call())


def test_a_pool_grows_then_shares_and_ends_a_retired_worker_after_its_last_user():
    with closing(ProcessPool("It", __name__, (lambda: os.getpid,), size=2)) as workers:
        with workers.worker() as first:
            with workers.worker() as second, workers.worker() as third:
                assert second is not first and third is first
                first.retired = True
            pid = first.wait(first.call())
        eventually(lambda: not alive(pid))
        with workers.worker() as idle, workers.worker() as replacement:
            assert idle is second and replacement not in (first, second)
