import pytest

from treadle.config import load_config
from treadle.errors import InputError

BASE = {"model": "m", "data": {"train": "t"}, "rewards": ["f1"]}


@pytest.mark.parametrize(
    ("overrides", "pools", "devices", "on_ray"),
    [
        ("", [("train", "rollout")], 1, False),
        ("runtime=ray", [("train", "rollout")], 1, True),
        ("ray.address=auto", [("train", "rollout")], 1, True),
        ("train.devices=4 rollout.devices=4", [("train", "rollout")], 4, True),
        ("train.devices=2", [("train",), ("rollout",)], 3, True),
        ("colocate=[]", [("train",), ("rollout",)], 2, True),
    ],
)
def test_devices_decide_the_layout(overrides, pools, devices, on_ray):
    config = load_config(BASE, overrides.split())
    assert (config.pools, config.devices, config.on_ray) == (pools, devices, on_ray)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("colocate=[[train,rollout]] train.devices=2", "train.devices is 2 and rollout.devices is 1"),
        ("colocate=[[train,rollout],[train]]", "names `train` twice"),
        ("colocate=[[train,rolout]]", "Did you mean `rollout`"),
        ("colocate=[[train,teacher]]", "`teacher`, which is no role"),
        ("runtime=embedded train.devices=2", "needs 3 devices"),
        ("train.devices=4 train.nodes=3", "Use one of: 1, 2, 4"),
        ("train.devices=4 train.shards=3", "Use one of: 1, 2, 4"),
        ("sync.delta=true rollout.engine=vllm rollout.urls=http://127.0.0.1:1", "can only load a whole model"),
        ("sync.transport=broadcast", "two processes on one GPU"),
        ("sync.transport=shared colocate=[]", "not colocated"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_config(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(BASE, overrides.split())
