"""A key that a user's algorithm leaves without effect is named, and no other is."""

import logging

import numpy as np
import pytest
import torch

import treadle
from tests.algorithms.test_registry import own_registry  # noqa: F401
from tests.launch.test_train import again, rows
from treadle.algorithms.dropped_keys import note_dropped_keys
from treadle.algorithms.gkd import Gkd
from treadle.config import load_config

MINIMAL = {"model": "m", "data": {"train": "t"}, "rewards": "f1", "algorithm": {"name": "mine.py:Mine"}}


class Plain(treadle.Algorithm):
    def loss(self, s, c):
        return -s.logprob * c["advantage"]


class AbovePlain(Plain):
    def loss(self, scores, columns):
        return 2 * super().loss(scores, columns)


class Extended(treadle.Algorithm):
    def loss(self, scores, columns):
        return self.inherited(scores, columns)

    def inherited(self, scores, columns):
        return treadle.Algorithm.loss(self, scores, columns)


def penalty(options, scores, columns):
    return options.kl * (scores.logprob - columns["reference"])


class OwnKl(treadle.Algorithm):
    def loss(self, scores, columns):
        return penalty(self.config.algorithm, scores, columns) - scores.logprob * columns["advantage"]


class OwnAdvantages(treadle.Algorithm):
    def advantages(self, groups):
        return [[episode.reward for episode in group.episodes] for group in groups]


class OwnStep(treadle.Algorithm):
    def step(self, groups, models, step):
        return treadle.Outcome(self.advantages(groups), {})


class WatchedPlain(Plain):
    def step(self, groups, models, step):
        return super().step(groups, models, step)


class FromScratch(treadle.BaseAlgorithm):
    def step(self, groups, models, step):
        return treadle.Outcome([], {})


class OwnGkd(Gkd):
    pass


@pytest.mark.parametrize(
    ("kind", "overrides", "dropped"),
    [
        (Plain, "", ""),
        (Plain, "algorithm.kl=10", "algorithm.kl"),
        (Plain, "algorithm.entropy_bonus=1 algorithm.advantage=rloo batch.updates=2", "algorithm.entropy_bonus"),
        (Plain, "algorithm.loss=cispo algorithm.cap=2", "algorithm.cap algorithm.loss"),
        (Plain, "rollout.staleness=1", "algorithm.correction"),
        (Plain, "rollout.staleness=1 algorithm.correction=none", ""),
        (Plain, "teacher=t", "algorithm.teacher_weight"),
        (AbovePlain, "algorithm.kl=10", "algorithm.kl"),
        (WatchedPlain, "algorithm.kl=10 algorithm.average=sequence", "algorithm.kl"),
        (Extended, "algorithm.kl=10 algorithm.clip_high=0.3 teacher=t rollout.staleness=1", ""),
        (Extended, "algorithm.beta=1 teacher=t", "algorithm.beta"),
        (OwnKl, "algorithm.kl=10", ""),
        (OwnKl, "algorithm.kl=10 algorithm.kl_estimator=k2", "algorithm.kl_estimator"),
        (OwnAdvantages, "algorithm.kl=10 algorithm.advantage=rloo", "algorithm.advantage"),
        (OwnStep, "algorithm.kl=10 algorithm.advantage=rloo batch.updates=2", "algorithm.kl batch.updates"),
        (FromScratch, "algorithm.advantage=rloo", "algorithm.advantage"),
        (OwnGkd, "algorithm.beta=1 algorithm.entropy_bonus=1 teacher=t", "algorithm.entropy_bonus"),
    ],
)
def test_just_the_dropped_keys_are_named(kind, overrides, dropped, caplog):
    with caplog.at_level(logging.WARNING):
        note_dropped_keys(kind(load_config(MINIMAL, overrides.split())))
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == dropped.split()


def test_a_run_says_so_and_a_loss_that_calls_the_built_in_one_has_the_penalty_once(config, capsys):
    treadle.register_algorithm("plain", Plain)
    treadle.register_algorithm("extended", Extended)
    options = ["algorithm.kl=10", "steps=2"]
    ours, built_in = (again(config, name, f"algorithm.name={name}", *options) for name in ("extended", "grpo"))
    assert ours.metrics[1]["grad_norm"] == built_in.metrics[1]["grad_norm"]
    assert "no effect" not in capsys.readouterr().err
    again(config, "plain", "algorithm.name=plain", *options)
    assert "algorithm.kl has no effect: Plain never reads it." in capsys.readouterr().err


def test_the_numbers_of_numpy_and_torch_are_logged_and_anything_else_is_named(config):
    metrics = {"a": np.float32(0.5), "b": torch.ones(1, requires_grad=True), "c": np.int64(3), "d": np.arange(2)}
    metrics |= {"e": torch.tensor(torch.nan, dtype=torch.bfloat16), "f": "text"}

    class Reporting(treadle.Algorithm):
        def step(self, groups, models, step):
            return treadle.Outcome(torch.ones(len(groups), 4), metrics)

    treadle.register_algorithm("reporting", Reporting)
    result = again(config, "good", "algorithm=reporting", "steps=1")
    assert [result.metrics[0][key] for key in metrics] == [0.5, 1, 3, [0, 1], None, "text"]
    assert {sample["advantage"] for sample in rows(result, "samples")} == {1}
    metrics["g"] = {1, 2}
    with pytest.raises(treadle.InputError, match=r"The metric `g` .* It is \{1, 2\}"):
        again(config, "bad", "algorithm=reporting")


@pytest.mark.parametrize("more", [[], ["rewards=[]"], ["algorithm.beta=0.1"]])
def test_an_unknown_name_is_reported_before_what_a_recipe_lacks(config, more):
    with pytest.raises(treadle.InputError, match=r"algorithm\.name is `nonsense`\. .* Name your own"):
        treadle.train(config, ["algorithm.name=nonsense", *more])
    treadle.register_algorithm("known", Plain)
    with pytest.raises(treadle.InputError, match="rewards is missing"):
        treadle.train(config, ["algorithm.name=known", "rewards=[]"])
