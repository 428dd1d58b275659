"""Starting a private Ray on a machine that is too busy for Ray's own limits."""

import contextlib
import itertools
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import psutil
import pytest

import treadle
from tests.processes import descendants, eventually
from treadle.runtime import private_ray


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(private_ray, "wait", lambda futures, timeout: wait(futures, 0))


def test_a_start_may_take_any_time_while_it_progresses(no_waiting):
    address = Future()

    def sizes():
        for size in range(10):
            yield from [size] * private_ray.STALL_SECONDS
        address.set_result("here")
        yield 10

    assert private_ray._wait_while_progressing(address, sizes().__next__) == "here"


def test_going_round_in_circles_is_no_progress(no_waiting):
    with pytest.raises(treadle.RunError, match="no progress for 120 seconds"):
        private_ray._wait_while_progressing(Future(), itertools.cycle([100, 300, 200]).__next__)


def stop_our(program):
    """Waits for that part of Ray, among our own descendants, and freezes it."""

    def found():
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(word.endswith(program) for word in process.cmdline()[:3]):
                    return process
        return None

    process = eventually(found, 300)
    process.suspend()
    return process


@pytest.mark.slow
@pytest.mark.parametrize("program", ["dashboard/agent.py", "raylet/raylet"])
def test_ray_starts_though_a_part_of_it_is_held_up_past_rays_own_limit(program, monkeypatch):
    def hold_up():
        process = stop_our(program)
        time.sleep(35)
        process.resume()

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(hold_up)
        with treadle.Cluster(device="cpu") as cluster:
            held.result()
            cluster.reserve(1)


@pytest.mark.slow
def test_a_ray_that_is_stuck_is_given_up_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(private_ray, "STALL_SECONDS", 10)
    before = descendants()
    with ThreadPoolExecutor() as threads:
        threads.submit(stop_our, "gcs/gcs_server")
        with pytest.raises(treadle.RunError, match="no progress for 10 seconds"), private_ray.private_ray(True):
            pass
    assert descendants() <= before
