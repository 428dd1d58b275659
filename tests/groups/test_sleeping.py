"""Process groups that sleep, and that refuse on a CPU what would only hang or crash under NCCL."""

import pytest
import torch
import torch.distributed as dist

import treadle
from treadle.errors import InputError
from treadle.groups.communicators import require_distinct
from treadle.groups.world import World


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
    return cluster.reserve(2).start(Holder, backend="gloo")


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
