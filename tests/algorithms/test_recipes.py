"""Each advantage, loss, averaging, KL estimator, correction and divergence, against `naive`."""

import math

import pytest
import torch

from tests import tiny
from tests.algorithms import naive
from treadle.algorithms import advantages
from treadle.algorithms.divergence import jsd_terms
from treadle.launch.specs import trainer_spec
from treadle.model import head, policy
from treadle.trainer.torch.rank import TrainerRank


def step(config):
    rank = naive.watch(TrainerRank(trainer_spec(config, 1)))
    return naive.real_step(config, rank, rank.frozen.get("reference"), rank.frozen.get("teacher")), rank.seen


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize("recipe", naive.RECIPES)
def test_loss_and_gradients(model_of, recipe, budget, monkeypatch):
    monkeypatch.setattr(head, "tile_elements", lambda _: 1)  # Two slices of the vocabulary.
    monkeypatch.setenv("TREADLE_REHEARSE", "1")  # Frozen models really leave while idle.
    config = naive.configure(model_of("llama"), model_of("qwen3"), recipe, f"train.micro_batch_tokens={budget}")
    metrics, gradients = step(config)
    naive.assert_equals_naive(config, metrics, gradients)
    assert recipe not in ("dapo", "dr_grpo", "gspo", "cispo") or 0 < metrics["clipped"] < 1


@pytest.mark.parametrize(("student", "teacher"), [("gemma2", "phi"), ("phi", "gemma2"), ("bloom", "qwen3_5_text")])
@pytest.mark.parametrize("recipe", ["jsd", "entropy"])
def test_heads_with_caps_and_biases_and_the_plain_path(model_of, student, teacher, recipe):
    config = naive.configure(model_of(student), model_of(teacher), recipe)
    naive.assert_equals_naive(config, *step(config))


def test_heads_of_unknown_form(model_of, monkeypatch):
    monkeypatch.setattr(policy, "_head_form", lambda *_: None)
    config = naive.configure(model_of("llama"), model_of("qwen3"), "jsd")
    naive.assert_equals_naive(config, *step(config))


@pytest.mark.parametrize(("beta", "value"), [(0, 0.368064), (1, 0.510826), (0.5, 0.101749), (0.25, 0.071881)])
def test_beta_weighs_the_teacher(beta, value):
    teacher, student = torch.tensor([0.9, 0.1]).log(), torch.tensor([0.5, 0.5]).log()
    assert jsd_terms(teacher, student, beta).sum().item() == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("beta", [1e-4, 0.01, 0.99, 1 - 1e-4])
def test_a_beta_near_an_end_is_not_taken_for_that_end(beta):
    """The divergence goes to 0 there, and not to the KL that beta 0 or 1 stands for."""
    teacher, student = [0.9, 0.1 - 1e-6, 1e-6], [0.5, 1e-6, 0.5 - 1e-6]
    exact = 0
    for p, q in zip(teacher, student, strict=True):
        mixture = beta * p + (1 - beta) * q
        exact += beta * p * math.log(p / mixture) + (1 - beta) * q * math.log(q / mixture)
    terms = jsd_terms(torch.tensor(teacher).log(), torch.tensor(student).log(), beta)
    assert terms.sum().item() == pytest.approx(exact, rel=1e-3)


def test_the_top_k_is_a_lower_bound_that_all_of_the_vocabulary_meets(model_of):
    def loss(top_k):
        return step(
            naive.configure(model_of("llama"), model_of("qwen3"), {"name": "gkd", "top_k": top_k}, "batch.updates=1")
        )[0]["loss"]

    assert 0 < loss(2) < loss(50) < loss(None) == pytest.approx(loss(10_000), abs=1e-5)


@pytest.mark.parametrize(("top_k", "beta"), [(None, 0.25), (None, 1), (100, 0.25)])
@pytest.mark.parametrize("widths", [(272, 600), (600, 272)])
def test_heads_of_different_widths(tmp_path, widths, top_k, beta):
    student, teacher = (tiny.save_model(tmp_path / str(w), "llama", seed=w, vocab_size=w) for w in widths)
    config = naive.configure(student, teacher, {"name": "gkd", "top_k": top_k, "beta": beta})
    naive.assert_equals_naive(config, *step(config))


@pytest.mark.parametrize(
    ("name", "rewards", "expected"),
    [
        ("dr_grpo", [[1, 3], [5]], [[-1, 1], [0]]),
        ("dr_grpo", [[1, None, 0]], [[0.5, None, -0.5]]),
        ("rloo", [[1, None, 0], [None]], [[1, None, -1], [None]]),
        *((name, [[0.7] * 7], [[0] * 7]) for name in ("grpo", "dr_grpo", "rloo", "reinforce_pp")),
    ],
)
def test_advantages_exactly(name, rewards, expected):
    assert advantages.estimate(name, rewards) == expected
