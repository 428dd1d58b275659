"""Process groups that sleep, and that refuse on a CPU what would only hang or crash under NCCL."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import treadle
from treadle.config.roles import TrainConfig
from treadle.doctor.checks import _check_nccl_beside_gloo
from treadle.errors import InputError
from treadle.runtime import process_groups
from treadle.runtime.process_groups import World, require_distinct
from treadle.trainer.megatron import start as megatron


class Holder:
    """A user's worker, with a subgroup of its own."""

    def __init__(self):
        self.device = torch.device("cuda" if dist.get_backend_config().startswith("cuda") else "cpu")
        self.pair = dist.new_group([0, 1])

    def total(self):
        tensor = torch.ones(1, device=self.device)
        dist.all_reduce(tensor, group=self.pair)
        return tensor.item()


@pytest.fixture(scope="module")
def group(cluster):
    return cluster.reserve(2).start(
        Holder, backend="gloo", environment=megatron.environment(TrainConfig(backend="megatron", devices=2, tensor=2))
    )


def check_sleep(group):
    for _ in range(2):
        group.sleep()
        with pytest.raises(treadle.RunError, match="which is asleep"):
            group.call("total")
        assert group.run(lambda _: World.current.combine(1)) == [2, 2]
        group.wake()
        assert group.call("total") == [2, 2]


def test_a_handle_raises_while_asleep_and_works_after(group):
    check_sleep(group)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_groups_sleep_too(cluster):
    with treadle.Cluster(device="gpu") as gpus:
        check_sleep(gpus.reserve(2).start(Holder, backend="nccl"))


def check_explicit_nccl(group, device):
    def total(holder, name=None):
        tensor = torch.ones(1, device=device if name == "nccl" else "cpu")
        dist.all_reduce(tensor, group=name and getattr(holder, name))
        return tensor.item()

    group.run(
        lambda holder: vars(holder).update(nccl=dist.new_group(backend="nccl"), gloo=dist.new_group(backend="gloo"))
    )
    for _ in range(2):
        assert group.run(total, "nccl") == [2, 2]
        group.sleep()
        with pytest.raises(treadle.RunError, match="which is asleep"):
            group.run(total, "nccl")
        assert group.run(total) == group.run(total, "pair") == group.run(total, "gloo") == [2, 2]
        group.wake()
    group.run(lambda holder: dist.destroy_process_group(holder.nccl))


def test_a_group_that_names_nccl_sleeps_while_its_gloo_world_works(group):
    """In a rehearsal, gloo stands in for NCCL."""
    check_explicit_nccl(group, "cpu")
    check_sleep(group)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_real_nccl_group_sleeps_while_its_gloo_world_works(cluster):
    with treadle.Cluster(device="gpu") as gpus:
        check_explicit_nccl(gpus.reserve(2).start(Holder, backend="gloo"), "cuda")


@pytest.mark.slow
def test_the_doctors_check_of_that_passes_in_a_rehearsal(group):
    _check_nccl_beside_gloo(group.pool.start(lambda: dist.new_group(backend="nccl"), backend="gloo"))


def test_two_ranks_that_each_send_before_they_receive_do_not_deadlock(group):
    """As a pipeline's stages do. A rehearsal runs a rank's sends and receives one after the other, as NCCL does."""

    def swap(holder):
        rank = dist.get_rank()
        sent, received = ([torch.full((9,), 10.0 * rank + n, device="cpu") for n in range(2)] for _ in range(2))
        both = [(dist.isend, it) for it in sent] + [(dist.irecv, it) for it in received]
        for work in dist.batch_isend_irecv([dist.P2POp(*it, 1 - rank, holder.pair) for it in both]):
            work.wait()
        return [tensor[0].item() for tensor in received]

    assert group.run(swap) == [[10, 11], [0, 1]]


def test_a_send_that_is_not_waited_for_still_goes(group):
    def one_way(holder):
        holder.tensor = torch.full((1,), 7.0 * dist.get_rank(), device="cpu")
        holder.work = dist.isend(holder.tensor, 0) if dist.get_rank() else dist.recv(holder.tensor, 1)
        return holder.tensor.item()

    assert group.run(one_way) == [7, 7]


@pytest.fixture
def over_a_mock(monkeypatch):
    monkeypatch.setattr(process_groups, "connect", lambda *_: inner)
    inner, group = (
        mock.Mock(),
        process_groups.SleepingGroup("", dist.HashStore(), 0, 1, torch.device("cpu"), timedelta(seconds=9), None),
    )
    group.open()
    return group, inner


def test_coalescing_reaches_the_communicator(over_a_mock, monkeypatch):
    (group, inner), device = over_a_mock, torch.device("cpu")
    monkeypatch.setenv("TREADLE_REHEARSE", "1")
    with dist.distributed_c10d._coalescing_manager(group, device):
        group.send([torch.ones(1)], 1, 0)
        group.recv([torch.ones(1)], 1, 0)
    assert [call[0] for call in inner.method_calls] == ["_start_coalescing", "send", "recv", "_end_coalescing"]


def test_free_memory_is_asked_for_only_when_a_communicator_first_runs_a_collective(over_a_mock, monkeypatch):
    (group, _), asked = over_a_mock, []
    monkeypatch.setattr(process_groups, "make_room", asked.append)
    for expected in (1, 2):
        for _ in range(3):
            group.allreduce([torch.ones(1)])
        assert len(asked) == expected
        group.shutdown()
        group.open()


def test_megatrons_tensor_parallelism_gets_one_connection_to_its_device(group):
    assert group.run(lambda _: os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]) == ["1", "1"]
    assert megatron.environment(TrainConfig(devices=2, tensor=2)) == {}


def test_a_host_tensor_on_a_device_group_is_refused(group):
    with pytest.raises(treadle.RunError, match="host tensor on a device group"):
        group.run(lambda _: dist.all_reduce(torch.ones(1)))


@pytest.mark.parametrize(
    "collective",
    [
        lambda rank: (dist.broadcast if rank else dist.all_reduce)(torch.ones(1, device="cpu"), *[0] * rank),
        lambda rank: dist.all_reduce(torch.ones(1 + rank, device="cpu")),
    ],
    ids=["kind", "size"],
)
def test_ranks_that_issue_different_collectives_are_caught(group, collective):
    with pytest.raises(treadle.RunError, match="issued different collectives"):
        group.run(lambda _: collective(dist.get_rank()))


def test_two_processes_on_one_gpu_cannot_share_an_nccl_group():
    store = dist.HashStore()
    store.multi_set(["gpu/0", "gpu/1"], ["a", "b"])
    require_distinct(store, 2, 3, "c")
    with pytest.raises(InputError, match=r"Ranks 1 and 2 .* both on the GPU b"):
        require_distinct(store, 2, 3, "b")
