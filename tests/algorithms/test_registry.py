"""A user's own algorithm, in one process. test_on_ray.py runs the example on Ray."""

import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.launch.test_train import again, rows
from treadle.algorithms import registry

EXAMPLE = Path(__file__).parents[2] / "examples/custom_algorithm/best_of_n.py"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    monkeypatch.setattr(sys, "path", sys.path[:])


def test_the_example_is_short_and_learns(config):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    options = [f"algorithm.name={EXAMPLE}:BestOfN", "algorithm.args.keep=1", "steps=25", "optimizer.lr=1e-2"]
    result = again(config, "run", *options)
    assert result.metrics[-1]["reward"] > result.metrics[0]["reward"] + 0.2
    assert [sample["advantage"] for sample in rows(result, "samples")].count(1) == 25 * 3


def test_a_loss_of_ones_own_sees_episodes_without_an_advantage(config):
    class Likelihood(treadle.Algorithm):
        def loss(self, scores, columns):
            return -scores.logprob

    treadle.register_algorithm("likelihood", Likelihood)
    result = again(config | {"rewards": [lambda: 1]}, "run", "algorithm.name=likelihood", "steps=1")
    logprobs = [value for sample in rows(result, "samples") for value in sample["logprobs"]]
    assert result.metrics[0]["loss"] == pytest.approx(-np.mean(logprobs), abs=1e-4)


def test_a_whole_step(config):
    class FirstOnly(treadle.Algorithm):
        def step(self, groups, models, step):
            turn = groups[0].episodes[0].turns[0]
            batch = treadle.Batch((turn,), {"weight": np.ones(len(turn.ids), np.float32)})
            update = models.learner.update(batch, lambda scores, _: -scores.logprob, step)
            return treadle.Outcome(self.advantages(groups), {"mine": update.loss + sum(turn.logprobs)})

    treadle.register_algorithm("first", FirstOnly)
    assert [line["mine"] for line in again(config, "run", "algorithm=first").metrics] == pytest.approx(
        [0] * 3, abs=1e-4
    )


def test_mistakes(config, tmp_path):
    with pytest.raises(treadle.InputError, match="`gkd` is already registered"):
        treadle.register_algorithm("gkd", treadle.Algorithm)
    (file := tmp_path / "mine.py").write_text(
        "import treadle\nclass Plain: pass\nclass Mean(treadle.Algorithm):\n"
        "    def loss(self, scores, columns): return scores.logprob.mean()"
    )
    for name, options, message in [
        ("Plain", [], "not a subclass of treadle.Algorithm"),
        ("Maen", [], "Did you mean `Mean`"),
        ("Mean", ["algorithm.args.x=1"], "unexpected keyword argument 'x'"),
        ("Mean", [], "a value for each token"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            again(config, "run", f"algorithm.name={file}:{name}", *options)


class Reports(treadle.Algorithm):
    def loss(self, scores, columns):
        return -scores.logprob, {"surprise": -scores.logprob, "two": 2, "likely": scores.logprob > -5}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_class_is_an_algorithm_and_its_loss_reports_metrics(config, request, devices):
    if devices > 1:
        request.getfixturevalue("cluster")
    options = ["steps=1", "train.micro_batch_tokens=30", f"train.devices={devices}", "algorithm.average=token"]
    result = again(config | {"algorithm": Reports}, "run", *options)
    logprobs = np.array([value for sample in rows(result, "samples") for value in sample["logprobs"]])
    reported = [result.metrics[0][name] for name in ("surprise", "two", "likely")]
    assert reported == pytest.approx([-logprobs.mean(), 2, (logprobs > -5).mean()], abs=1e-4)


def test_a_class_that_is_defined_again_is_registered_again(config):
    def define(value):
        class Constant(treadle.Algorithm):
            def loss(self, scores, columns):
                return -scores.logprob, {"value": value}

        treadle.register_algorithm("constant", Constant)

    define(1), define(2)
    assert again(config, "run", "algorithm=constant", "steps=1").metrics[0]["value"] == pytest.approx(2)
    with pytest.raises(treadle.InputError, match="already registered"):
        treadle.register_algorithm("constant", Reports)
