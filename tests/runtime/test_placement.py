"""Placement on two nodes with fake GPUs: one has numbers 8 and 1, and the other 0 to 3."""

import contextlib
import os
import sys
import threading

import pytest
import ray

import treadle
from tests.processes import eventually
from treadle.runtime import ray as launcher
from treadle.system.processes import Child

pytestmark = pytest.mark.slow

# `ray start` refuses to add a node to a cluster that is held to loopback.
NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
options = {"num_cpus": 0, "object_store_memory": 10**8, "min_worker_port": 0, "max_worker_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], num_gpus=int(sys.argv[2]), dashboard_agent_listen_port=0, **options))
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def nodes(cluster, tmp_path_factory):
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}")
    with contextlib.ExitStack() as stack:
        for count, visible in enumerate(("8,1", "0,1,2,3"), 2):
            command = ["env", f"HOME={home}", f"CUDA_VISIBLE_DEVICES={visible}", sys.executable, "-c", NODE]
            stack.callback(Child([*command, ray.get_runtime_context().gcs_address, str(visible.count(",") + 1)]).kill)
            eventually(lambda count=count: len(ray.nodes()) == count, seconds=90)
        yield


@pytest.fixture
def gpus(nodes):
    with treadle.Cluster(device="gpu") as gpus:
        yield gpus


def where():
    local = int(os.environ["LOCAL_RANK"])
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[local]
    return ray.get_runtime_context().get_node_id(), gpu, local, int(os.environ["LOCAL_WORLD_SIZE"])


def places(pool):
    with contextlib.closing(pool.start(where, backend=None)) as group:
        return group.run(lambda place: place)


def test_spread_ranks_each_use_the_device_that_they_were_given(gpus):
    found = places(gpus.reserve(4, nodes=2))
    assert [place[2:] for place in found] == [(0, 2), (1, 2)] * 2
    assert found[0][0] == found[1][0] != found[2][0] == found[3][0]
    assert ["1", "8"] in [[place[1] for place in found[start : start + 2]] for start in (0, 2)]


def test_a_pool_is_packed_its_groups_share_devices_and_other_pools_do_not(gpus):
    shared = gpus.reserve(3)
    first, other = places(shared), places(gpus.reserve(1))
    assert places(shared) == first and len({place[0] for place in first}) == 1
    assert len({place[:2] for place in first + other}) == 4


def test_a_cluster_that_is_too_small_says_asked_against_available(gpus, monkeypatch):
    gpus.reserve(1)
    monkeypatch.setattr(launcher, "PLACE_SECONDS", 1)
    with pytest.raises(treadle.InputError, match=r"train asks for 8 GPUs, and \d are free, after 1 .* 6 in all"):
        gpus.reserve(8, name="train")
    with pytest.raises(treadle.InputError, match="asks for 3 GPUs on 3 nodes"):
        gpus.reserve(3, nodes=3)


def test_a_run_can_wait_for_devices(gpus, monkeypatch):
    gpus.reserve(6)
    monkeypatch.setattr(launcher, "PLACE_SECONDS", 0)
    threading.Timer(1, gpus.close).start()
    with treadle.Cluster(device="gpu", wait=60) as patient:
        assert len(places(patient.reserve(1))) == 1


def test_a_users_actors_keep_their_several_gpus_in_a_group(gpus):
    class Mine:
        def gpus(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    actors = [ray.remote(num_gpus=2, num_cpus=0)(Mine).remote() for _ in range(3)]
    own = ray.get([actor.gpus.remote() for actor in actors])
    group = gpus.adopt(actors, backend="gloo")
    assert group.call("gpus") == own and [len(it.split(",")) for it in own] == [2, 2, 2]
    places = group.run(lambda _: (int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])))
    assert sorted(places) == [(1, 0), (2, 0), (2, 1)]
    group.close()
    for actor in actors:
        ray.kill(actor)
