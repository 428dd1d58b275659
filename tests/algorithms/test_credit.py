"""Credit for each turn, as whole runs, against stock transformers and returns that are written out."""

import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests import tiny
from tests.algorithms.test_offline import DESCENT, classifier, save_classifier
from treadle.algorithms import advantages
from treadle.records import Episode, Group

RATE, GAMMA = 0.05, 0.8


@pytest.fixture
def config(base_config):
    """Episodes of one to three turns. A reward function grades the last one too."""

    class Walk:
        def reset(self, row):
            self.steps = 0

        def step(self, reply):
            self.steps += 1
            return "On.", len(reply.strip()) % 5 / 4 - 0.5, sum(reply.encode()) % 3 == 0

        def metrics(self):
            return {"steps": self.steps}

    return base_config | {
        "environment": Walk,
        "episode": {"turns": 3, "workers": 1},
        "rewards": [{"name": lambda completion: len(completion) / 8, "label": "last", "workers": 1}],
        "batch": {"prompts": 2, "samples": 5},
        "optimizer": DESCENT | {"lr": RATE * DESCENT["lr"]},
        "steps": 1,
        "log": {"samples": "all"},
    }


def train(config):
    result = treadle.train(config)
    samples = tiny.read_rows(result.output_dir / "samples.jsonl")
    for sample in samples:
        given = [len(turn["reply"].strip()) % 5 / 4 - 0.5 for turn in sample["turns"]]
        assert [turn["reward"] for turn in sample["turns"]] == given
        sample["each"] = [*given[:-1], given[-1] + sample["rewards"]["last"]]
    assert {len(sample["turns"]) for sample in samples} == {1, 2, 3}
    assert result.metrics[0]["environment/steps"] == result.metrics[0]["turns"]
    return result, samples


def assert_descended(result, config, weighted):
    """`weighted` has each turn with the advantage of its tokens."""
    model = tiny.stock(config["model"])
    terms = [tiny.stock_logprobs(model, it["prompt_ids"], it["completion_ids"]) * weight for it, weight in weighted]
    torch.cat(terms).mean().backward()
    expected = {name: it.detach() + RATE * it.grad for name, it in model.named_parameters()}
    assert max(it.grad.abs().max() for it in model.parameters()) * RATE > 1e-3
    trained = {name: it.detach() for name, it in tiny.stock(result.model_dir).named_parameters()}
    torch.testing.assert_close(trained, expected, atol=2e-5, rtol=0)


def test_the_gradient_of_grpo(config):
    result, samples = train(config | {"algorithm": {"credit": "turn", "gamma": GAMMA}})

    def later(sample, at):
        return sum(GAMMA**n * reward for n, reward in enumerate(sample["each"][at:]))

    weighted = []
    for sample in samples:
        for at, turn in enumerate(sample["turns"]):
            peers = [later(it, at) for it in samples if it["group"] == sample["group"] and at < len(it["turns"])]
            spread = statistics.stdev(peers) if len(peers) > 1 else 0
            weighted.append((turn, (later(sample, at) - statistics.fmean(peers)) / (spread + 1e-4)))
            assert turn["advantage"] == pytest.approx(weighted[-1][1], abs=1e-6)
    assert_descended(result, config, weighted)


@pytest.mark.slow
@pytest.mark.parametrize("credit", [{}, {"credit": "episode"}])
def test_the_gradient_of_ppo(config, model_of, tmp_path, credit):
    start = save_classifier(model_of("qwen3"), tmp_path / "critic")
    options = {"name": "ppo", "gamma": GAMMA, "lam": 0.9, "whiten": False, **credit}
    result, samples = train(config | {"algorithm": options, "critic": {"model": start}})
    critic, weighted = classifier(start).requires_grad_(False), []
    for sample in samples:
        values, rewards = [], []
        each = [*[0] * (len(sample["turns"]) - 1), sample["reward"]] if credit else sample["each"]
        for turn, reward in zip(sample["turns"], each, strict=True):
            hidden = critic.base_model(torch.tensor([turn["prompt_ids"] + turn["completion_ids"]])).last_hidden_state
            values += critic.score(hidden)[0, len(turn["prompt_ids"]) - 1 : -1, 0].tolist()
            rewards += [*[0] * (len(turn["completion_ids"]) - 1), reward]
        errors = [r + GAMMA * after - now for r, now, after in zip(rewards, values, [*values[1:], 0], strict=True)]
        sums = [sum((GAMMA * 0.9) ** n * error for n, error in enumerate(errors[at:])) for at in range(len(errors))]
        parts = torch.tensor(sums).split([len(turn["completion_ids"]) for turn in sample["turns"]])
        weighted += zip(sample["turns"], parts, strict=True)
    assert_descended(result, config, weighted)


def by_turn(name, episodes):
    def compare(groups):
        return advantages.estimate(name, [[it.reward for it in group.episodes] for group in groups])

    return advantages.by_turn([Group(0, None, tuple(episodes))], 1, compare)[0]


NAMES = st.sampled_from(["grpo", "dr_grpo", "rloo"])
REWARDS = st.integers(-20, 20).map(lambda it: it / 10)
TURN = tiny.turn([1], [2])


@given(NAMES, st.lists(REWARDS | st.none(), min_size=1, max_size=5), st.integers(1, 3))
def test_a_reward_at_the_end_alone_gives_each_turn_the_episodes_advantage(name, rewards, turns):
    expected = [it if it is None else pytest.approx((it,) * turns) for it in advantages.estimate(name, [rewards])[0]]
    assert by_turn(name, [Episode((TURN,) * turns, reward) for reward in rewards]) == expected


@given(NAMES, st.lists(REWARDS, min_size=2, max_size=5), REWARDS)
def test_a_turn_gets_no_credit_for_what_came_before_it(name, firsts, second):
    episodes = [Episode((TURN, TURN), first + second, turn_rewards=(first, second)) for first in firsts]
    assert {values[1] for values in by_turn(name, [*episodes, Episode((), 0.5)])[:-1]} == {0}
