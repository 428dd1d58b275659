"""Process groups over a user's own Ray actors."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist

import treadle

ray = pytest.importorskip("ray")

pytestmark = pytest.mark.slow


def actor_class():
    class Mine:
        def __init__(self, value):
            self.value = value

        def total(self):
            tensor = torch.tensor([self.value])
            dist.all_reduce(tensor)
            return dist.get_rank(), tensor.item()

        def state(self):
            process = psutil.Process()
            return process.pid, dist.is_initialized(), dict(os.environ), torch.get_num_threads()

        def listening(self):
            return {it.laddr for it in psutil.Process().net_connections() if it.status == psutil.CONN_LISTEN}

    return ray.remote(Mine)


def each(actors, method):
    return ray.get([getattr(actor, method).remote() for actor in actors])


@pytest.fixture(scope="module")
def actors(cluster):
    return [actor_class().remote(value) for value in (1, 10, 100)]


def test_actors_join_groups_in_turn_and_are_left_as_they_were(cluster, actors):
    state, listening = each(actors, "state"), each(actors, "listening")
    for members, rendezvous, total in [(actors, "tcp", 111), (actors[:0:-1], "env", 110)]:
        group = cluster.adopt(members, backend="gloo", rendezvous=rendezvous)
        expected = [(rank, total) for rank in range(len(members))]
        assert each(members, "total") == group.call("total") == expected
        assert group.run(lambda _: int(os.environ["LOCAL_RANK"])) == list(range(len(members)))
        group.sleep()
        with pytest.raises(RuntimeError, match="which is asleep"):
            each(members, "total")
        group.wake()
        assert each(members, "total") == expected
        group.close()
        assert each(actors, "state") == state and each(actors, "listening") == listening


def test_mistakes_are_named_and_harm_no_group(cluster, actors):
    for wrong, message in [([], "handles"), (actors[0], "handles"), ([1], "handles"), (actors[:1] * 2, "twice")]:
        with pytest.raises(treadle.InputError, match=message):
            cluster.adopt(wrong)
    with pytest.raises(treadle.InputError, match="needs a GPU"):
        cluster.adopt(actors, backend="nccl")
    with treadle.Cluster(device="cpu") as inner:
        group = inner.adopt(actors[:2])
        with pytest.raises(treadle.InputError, match="rank 0 is already in a process group"):
            cluster.adopt(actors[1:])
        assert group.call("total") == [(0, 11), (1, 11)]
    assert [state[1] for state in each(actors, "state")] == [False] * 3


def test_a_dead_actor_is_named_and_the_others_can_join_again(cluster, actors):
    doomed = actor_class().remote(0)
    group = cluster.adopt([actors[0], doomed], role="mine", timeout=20)  # Which frees the one that waits for it.
    with pytest.raises(treadle.RunError, match=r"^mine rank 1 died during"):
        group.run(lambda actor: actor.total() if actor.value else os._exit(1))
    group.close()
    with pytest.raises(treadle.RunError, match="has died"):
        cluster.adopt([doomed])
    group = cluster.adopt(actors[:2])
    assert group.call("total") == [(0, 11), (1, 11)]
    group.close()
