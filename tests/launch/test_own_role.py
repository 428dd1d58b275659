"""A frozen scoring role that the package knows nothing of is planned, placed, slept and recovered."""

import os
import signal

import pytest

import treadle
from tests.launch.test_on_ray import assert_same_run
from tests.launch.test_train import again, rows
from treadle.config import load_config
from treadle.launch.plan import make_plan


class Anchored(treadle.Algorithm):
    def roles(self):
        return [*super().roles(), "anchor"]

    def loss(self, scores, columns):
        return super().loss(scores, columns) + 0.1 * (scores.logprob - columns["anchor"]) ** 2


def bytes_on_the_device(replica):
    return sum(tensor.untyped_storage().nbytes() for tensor in replica.scorer.backend.parameters())


@pytest.mark.slow
def test_a_scoring_role_from_outside(cluster, resumable, model_of):
    config = resumable | {"algorithm": f"{__file__}:Anchored", "checkpoint": {"every": 2}, "ray": {"device": "cpu"}}
    inside = [f"scorers.anchor.model={model_of('qwen3')}"]
    placed = [*inside, "scorers.anchor.devices=1", "colocate=[[train, anchor]]"]
    with pytest.raises(treadle.InputError, match=r"needs the role `anchor`. Set scorers.anchor.model"):
        treadle.train(config)

    plan = make_plan(load_config(config, placed), device_memory=1 << 34)
    assert [pool["roles"] for pool in plan["pools"]] == [("train", "anchor"), ("rollout",)]
    assert plan["memory"]["anchor"]["training"]["weights"] > 0

    with treadle.Run(config, placed) as run:
        for step in run.steps():
            step.learn(step.sample())
            groups = run._training.roles.groups
            assert groups["anchor"].pool is groups["train"].pool is not groups["rollout"].pool
            assert groups["anchor"].run(bytes_on_the_device) == [0]
            if step.number == 3:
                os.kill(groups["anchor"].run(lambda _: os.getpid())[0], signal.SIGKILL)
        result = run.finish()
    (restart,) = (event for event in rows(result, "events") if event["event"] == "restart")
    assert "anchor rank 0 died during scoring" in restart["message"]
    assert_same_run(result, again(config, "inside", *inside))
