"""The parts of the torchrun launcher that need no torchrun. launch/test_two_nodes.py has whole runs."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.config import load_config
from treadle.launch.placement import check_job_size, launched
from treadle.runtime.torchrun import Torchrun, place
from treadle.runtime.torchrun_agent import Device
from treadle.runtime.torchrun_job import Job
from treadle.system.sockets import Listener

LEAST = {"model": "a/b", "data": {"train": "train.jsonl"}, "rewards": ["math"]}


@pytest.fixture
def job_of(monkeypatch):
    """As if this process drove a job with that many processes on each node."""

    def pretend(*sizes, gpus=()):
        job = Job.__new__(Job)
        devices = [Device(node, rank, gpus) for node, size in enumerate(sizes) for rank in range(size)]
        job.agents = [SimpleNamespace(device=device, lost=False) for device in devices]
        monkeypatch.setattr(Job, "current", job)
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")

    return pretend


@given(st.lists(st.integers(0, 8), min_size=1, max_size=5), st.integers(1, 30))
def test_devices_go_on_as_few_nodes_as_possible(sizes, devices):
    free = dict(enumerate(sizes))
    if devices > sum(sizes):
        with pytest.raises(treadle.InputError, match="too small"):
            place(free, devices, None, "a role")
    else:
        counts = place(free, devices, None, "a role")
        assert sum(counts.values()) == devices and all(0 < counts[node] <= free[node] for node in counts)
        assert sum(sorted(sizes, reverse=True)[: len(counts) - 1]) < devices


@pytest.mark.parametrize(
    ("sizes", "layout", "problem"),
    [
        ([2], "train.devices=2 rollout.devices=2", None),
        ([2, 2], "train.devices=2 rollout.devices=2 rollout.nodes=2 colocate=[]", None),
        ([4, 4], "train.devices=4 rollout.devices=2", None),
        ([1], "rollout.engine=sglang rollout.urls=http://127.0.0.1:1", None),
        ([8], "", "too many processes: torchrun has started 8.* asks for 1"),
        ([2, 2], "train.devices=2 rollout.devices=2", "too many"),
        ([2], "train.devices=2", r"too few .*\(2 for train, 1 for rollout\)"),
        ([2], "train.devices=2 train.nodes=2 rollout.devices=2", "2 devices on 2 nodes"),
    ],
)
def test_a_job_must_have_the_configs_devices(job_of, sizes, layout, problem, caplog):
    job_of(*sizes)
    config = load_config(LEAST, layout.split())
    if problem:
        with pytest.raises(treadle.InputError, match=problem):
            check_job_size(config)
    else:
        check_job_size(config)
        assert ("stay idle" in caplog.text) == (sizes == [4, 4])


def test_the_launcher_is_the_one_that_started_the_process(job_of):
    two = ["train.devices=2"]
    assert load_config(LEAST, two).launcher == "ray"
    with pytest.raises(treadle.InputError, match="torchrun did not start this process"):
        treadle.train(LEAST, ["runtime=torchrun"])
    with pytest.raises(treadle.InputError, match="Keep one of the two"):
        load_config(LEAST, ["runtime=torchrun", "ray.address=auto"])
    job_of(3)
    assert [load_config(LEAST, it).launcher for it in ([], two)] == ["embedded", "torchrun"]
    with pytest.raises(treadle.InputError, match=r"ray\.address asks for Ray"):
        launched(load_config(LEAST, ["ray.address=auto"]))


def test_each_process_needs_a_gpu_of_its_own(job_of):
    job_of(3, gpus=("4", "6"))
    with pytest.raises(treadle.InputError, match="no GPU of its own: its node shows 2"):
        Torchrun()
    assert not Torchrun("cpu").reserve(3).gpu


def test_only_a_connection_with_the_key_is_accepted():
    listener = Listener("127.0.0.1")
    with ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(listener.accept, 30)
        socket.create_connection(("127.0.0.1", listener.endpoint.port)).close()
        with pytest.raises(ConnectionError):
            replace(listener.endpoint, key="0" * 64).connect(30)
        with listener.endpoint.connect(30) as ours, accepted.result() as theirs:
            ours.sendall(b"!")
            assert theirs.recv(1) == b"!"
    listener.close()
