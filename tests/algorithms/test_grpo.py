"""GRPO's step on the real trainer, where it is easy to get wrong."""

import math
import random

import numpy as np
import pytest
import torch

from tests import tiny
from tests.algorithms import naive
from tests.trainer.test_equivalence import rank_of
from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.models import Models
from treadle.config import load_config
from treadle.records import Batch, Episode, Group


def watched(folder, budget=1000, lr=0.0):
    """A learner that remembers each update's batch and gradient."""
    rank = naive.watch(rank_of(folder, f"train.micro_batch_tokens={budget}", optimizer={"lr": lr, "eps": 1e-3}))
    learner, backward = rank, rank.backward
    learner.batches, learner.gradients = [], rank.seen
    learner.backward = lambda batch, *rest: learner.batches.append(batch) or backward(batch, *rest)
    return learner


def groups_with(*rewards):
    rng = random.Random(0)
    groups = []
    for draw, values in enumerate(rewards):
        prompt = tiny.tokens(rng, 5)
        episodes = [Episode((tiny.turn(prompt, tiny.tokens(rng, rng.randint(1, 9))),), value) for value in values]
        groups.append(Group(draw, None, tuple(episodes)))
    return groups


def step(learner, groups, **options):
    config = load_config({"model": "m", "data": {"train": "t"}, "rewards": "f1", "algorithm": options})
    return Algorithm(config).step(groups, Models(learner), 1)


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_mean_is_over_tokens_and_not_over_micro_batches(model_of, budget):
    learner = watched(model_of("llama"), budget)
    step(learner, [Group(0, None, (Episode((tiny.turn([5], [6]),), 1), Episode((tiny.turn([5], [7, 8, 9]),), 0)))])
    batch = Batch(learner.batches[0].turns, {**learner.batches[0].columns, "x": np.float32([4, 1, 1, 1])})
    assert learner.update(batch, lambda scores, columns: columns["x"] + 0 * scores.logprob, 1).loss == 1.75


@pytest.mark.parametrize("correction", ["none", "truncate", "mask"])
def test_an_unscored_episode_is_in_neither_the_sum_nor_the_denominator(model_of, correction):
    """A correction takes `exp` of the sampled log-probabilities, and a weight of 0 after that would leave a NaN."""
    live = (Episode((tiny.turn([5], [6]),), 1), Episode((tiny.turn([5], [7]),), 0))
    poisoned = [Episode((tiny.turn([5], [9] * 6, logprob),), None) for logprob in (math.nan, -math.inf)]
    learner = watched(model_of("llama"))
    clean, dirty = (step(learner, [Group(0, None, it)], correction=correction) for it in (live, (*live, *poisoned)))
    assert dirty.metrics["grad_norm"] == clean.metrics["grad_norm"] > 0
    torch.testing.assert_close(*learner.gradients, atol=0, rtol=0)
    assert dirty.metrics == clean.metrics
    assert learner.update(learner.batches[1], lambda scores, _: 1 + 0 * scores.logprob, 1).loss == 1.0


def test_an_end_token_that_is_also_the_pad_token_is_read_and_trained(model_of):
    """Against stock transformers, on a model whose config and tokenizer both pad with it."""
    stock, prompt = tiny.stock(model_of("qwen3")), (7, tiny.EOS, 8)
    assert stock.config.pad_token_id == tiny.make_tokenizer().pad_token_id == tiny.EOS
    right, wrong = (5, tiny.EOS), (5, 6, tiny.EOS)
    episodes = Episode((tiny.turn(prompt, right),), 1), Episode((tiny.turn(prompt, wrong),), 0)
    learner = watched(model_of("qwen3"))
    step(learner, [Group(0, None, episodes)], advantage="dr_grpo")
    gain = tiny.stock_logprobs(stock, prompt, right).sum() - tiny.stock_logprobs(stock, prompt, wrong).sum()
    (-0.5 * gain / 5).backward()
    expected = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(learner.gradients[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rewards", [[None, None], [0.7] * 7, [None, 1]])
def test_with_nothing_to_learn_the_gap_is_still_measured_and_adamw_still_steps(model_of, rewards):
    learner = watched(model_of("llama"), lr=0.01)
    step(learner, groups_with([0, 1]))
    before = learner.optimizer.masters["model.norm.weight"].detach().clone()
    metrics = step(learner, groups_with(rewards)).metrics
    assert learner.batches[1].turns == ()
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert metrics["logprob_gap"] > 1  # These turns claim a log-probability of 0.
    assert not torch.equal(learner.optimizer.masters["model.norm.weight"], before)


def test_groups_are_found_by_their_draw_in_any_order(model_of):
    a, b = groups_with([1, 3], [5])
    unit = pytest.approx(1 / (math.sqrt(2) + 1e-4))
    learner = watched(model_of("llama"))
    assert step(learner, [a, b]).advantages[::-1] == step(learner, [b, a]).advantages
    (low, high), (alone,) = step(learner, [a, b]).advantages
    assert (-low, high, alone) == (unit, unit, 0)


def test_an_episode_of_several_turns_counts_once(model_of):
    forked = Episode(tuple(tiny.turn([5, n], [6]) for n in (7, 8, 9)), 1)
    learner = watched(model_of("llama"))
    step(learner, [Group(0, None, (forked, Episode((tiny.turn([5], [6]),), 0)))])
    centred = learner.batches[0].columns["advantage"] * (math.sqrt(0.5) + 1e-4)
    assert centred == pytest.approx([0.5, 0.5, 0.5, -0.5])
