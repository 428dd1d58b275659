"""GRPO's step on the real trainer, against the formulas written out naively on stock transformers."""

import math
import random

import numpy as np
import pytest
import torch

from tests import tiny
from treadle.algorithms import advantages
from treadle.algorithms.grpo import Grpo
from treadle.config.schema import AlgorithmConfig, OptimizerConfig, TrainConfig
from treadle.model.loading import load_policy
from treadle.model.source import find_model
from treadle.records import Batch, Episode, Group
from treadle.trainer.torch.learner import TorchLearner
from treadle.trainer.torch.scorer import TorchScorer


class Watched(TorchLearner):
    """Remembers each update's batch and gradient. Weights would not do: Adam hides a wrong scale."""

    def __init__(self, folder, budget=1000, lr=0.0):
        source = find_model(folder)
        policy = load_policy(source, torch.float32, tiny.CPU)
        optimizer = OptimizerConfig(lr=lr, max_grad_norm=None, eps=1e-3)
        super().__init__(source, policy, TrainConfig(micro_batch_tokens=budget), optimizer, 1.0, steps=1)
        self.batches, self.gradients = [], []

    def backward(self, batch, loss):
        result = super().backward(batch, loss)
        self.batches.append(batch)
        self.gradients.append({n: m.grad.clone() for n, m in self.optimizer.masters.items() if m.grad is not None})
        return result


def groups_with(*rewards):
    rng = random.Random(0)
    groups = []
    for draw, values in enumerate(rewards):
        prompt = tiny.tokens(rng, 5)
        episodes = [Episode((tiny.turn(prompt, tiny.tokens(rng, rng.randint(1, 9))),), value) for value in values]
        groups.append(Group(draw, None, tuple(episodes)))
    return groups


def step(learner, groups, updates=1, reference=None, **options):
    return Grpo(AlgorithmConfig(**options), updates, reference).step(groups, learner, 1)


def naive(folder, reference_folder, groups, updates, kl):
    """Nothing is skipped or packed. Returns each update's loss and gradient."""
    model, old, reference = tiny.stock(folder), tiny.stock(folder), tiny.stock(reference_folder)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, weight_decay=0)
    samples = []
    for group in groups:
        scored = np.array([e.reward for e in group.episodes if e.reward is not None])
        for e in group.episodes:
            advantage = None if e.reward is None else (e.reward - scored.mean()) / (scored.std(ddof=1) + 1e-4)
            samples.append((e.turns[0], advantage))
    results, size = [], len(samples) // updates
    for start in range(0, len(samples), size):
        losses = []
        for t, advantage in samples[start : start + size]:
            if advantage is not None:
                now, before, ref = (tiny.stock_logprobs(m, t.context, t.ids) for m in (model, old, reference))
                ratio, d = (now - before.detach()).exp(), now - ref.detach()
                losses.append(
                    -torch.min(ratio * advantage, ratio.clamp(0.9, 1.28) * advantage) + kl * ((-d).exp() + d - 1)
                )
        (loss := torch.cat(losses).mean()).backward()
        results.append((loss.item(), {name: p.grad.clone() for name, p in model.named_parameters()}))
        adamw.step()
        adamw.zero_grad()
    return results


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize(("updates", "kl"), [(1, 0), (1, 0.1), (2, 0), (2, 0.1)])
def test_loss_and_gradients(model_of, tmp_path, updates, kl, budget):
    groups = groups_with([1, 0, 0.5], [0.7, 0.7, 0.7], [3, None, -1], [0, 1, 2])
    other = tiny.save_model(tmp_path, "llama", seed=1)
    reference = TorchScorer(load_policy(find_model(other), torch.float32, tiny.CPU), 1.0, budget) if kl else None
    learner = Watched(model_of("llama"), budget, lr=0.02)

    metrics = step(learner, groups, updates, reference, kl=kl, clip_low=0.1, clip_high=0.28).metrics

    losses, gradients = zip(*naive(model_of("llama"), other, groups, updates, kl), strict=True)
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    torch.testing.assert_close(learner.gradients, list(gradients), atol=1e-4, rtol=0)
    assert updates == 1 or 0 < metrics["clipped"] < 1
    assert not kl or metrics["kl"] > 0


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_mean_is_over_tokens_and_not_over_micro_batches(model_of, budget):
    learner = Watched(model_of("llama"), budget)
    step(learner, [Group(0, None, (Episode((tiny.turn([5], [6]),), 1), Episode((tiny.turn([5], [7, 8, 9]),), 0)))])
    batch = Batch(learner.batches[0].turns, {**learner.batches[0].columns, "x": np.float32([4, 1, 1, 1])})
    assert learner.update(batch, lambda scores, columns: columns["x"] + 0 * scores.logprob, 1).loss == 1.75


def test_an_unscored_episode_is_in_neither_the_sum_nor_the_denominator(model_of):
    live = (Episode((tiny.turn([5], [6]),), 1), Episode((tiny.turn([5], [7]),), 0))
    poisoned = [Episode((tiny.turn([5], [9] * 6, logprob),), None) for logprob in (math.nan, -math.inf)]
    learner = Watched(model_of("llama"))
    clean, dirty = (step(learner, [Group(0, None, episodes)]) for episodes in (live, (*live, *poisoned)))
    assert dirty.metrics == clean.metrics
    torch.testing.assert_close(*learner.gradients, atol=0, rtol=0)
    assert learner.update(learner.batches[1], lambda scores, _: 1 + 0 * scores.logprob, 1).loss == 1.0


@pytest.mark.parametrize("rewards", [[None, None], [0.7] * 7, [None, 1]])
def test_with_nothing_to_learn_the_gap_is_still_measured_and_adamw_still_steps(model_of, rewards):
    learner = Watched(model_of("llama"), lr=0.01)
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
    learner = Watched(model_of("llama"))
    assert step(learner, [a, b]).advantages[::-1] == step(learner, [b, a]).advantages
    (low, high), (alone,) = step(learner, [a, b]).advantages
    assert (-low, high, alone) == (unit, unit, 0)


def test_an_episode_of_several_turns_counts_once(model_of):
    forked = Episode(tuple(tiny.turn([5, n], [6]) for n in (7, 8, 9)), 1)
    learner = Watched(model_of("llama"))
    step(learner, [Group(0, None, (forked, Episode((tiny.turn([5], [6]),), 0)))])
    centred = learner.batches[0].columns["advantage"] * (math.sqrt(0.5) + 1e-4)
    assert centred == pytest.approx([0.5, 0.5, 0.5, -0.5])


def test_a_flat_group_is_exactly_zero():
    assert advantages.grpo([0.7] * 7) == [0.0] * 7


def test_no_score_is_not_a_score_of_zero():
    first, left_out, last = advantages.grpo([1, None, 0])
    assert (first, left_out, last) == (pytest.approx(0.5 / (math.sqrt(0.5) + 1e-4)), None, -first)
