"""Router replay, against a stock model whose routers are told by hand whom to choose."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.engines.test_builtin import mixed_requests
from tests.launch.test_train import again
from tests.trainer.test_equivalence import TURNS, WEIGHTS, relative_error
from treadle.compat.transformers import routers
from treadle.config import load_config
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.launch.specs import trainer_spec
from treadle.records import Batch, HeadOutputs
from treadle.trainer.torch.rank import TrainerRank

MIXTURES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "granitemoe", "qwen2_moe"]


def rank_of(config, folder, *overrides):
    config = load_config(config | {"model": folder}, ["algorithm.router_replay=R3", *overrides])
    return TrainerRank(trainer_spec(config, 1))


def recorded(rank, turns):
    experts = rank.score(turns, HeadOutputs(experts=True)).experts
    return tuple(replace(turn, experts=chosen) for turn, chosen in zip(turns, experts, strict=True))


@torch.no_grad()
def perturb(model):
    generator = torch.Generator().manual_seed(0)
    for router in routers(model):
        weight = next(router.parameters())
        weight += 0.2 * torch.randn(weight.shape, generator=generator)


def stock_with_experts(model, turn, monkeypatch):
    layers, topk, count = iter(turn.experts.transpose(1, 0, 2)), torch.topk, len(next(routers(model)[0].parameters()))

    def told(scores, *args, **options):
        if scores.shape[1:] != (count,):
            return topk(scores, *args, **options)
        ids = torch.tensor(next(layers)).long()
        ids = torch.cat([ids, ids[-1:]])  # The last token is read too, and predicts nothing.
        return scores.gather(1, ids), ids

    with monkeypatch.context() as patch:
        patch.setattr(torch, "topk", told)
        patch.setattr(torch.Tensor, "topk", told)
        return tiny.stock_logprobs(model, turn.context, turn.ids)


@pytest.mark.parametrize("option", ["train.micro_batch_tokens=40", "train.activation_checkpointing=true"])
@pytest.mark.parametrize("family", MIXTURES)
def test_recorded_experts_overrule_a_changed_router_which_still_learns(config, model_of, family, option, monkeypatch):
    rank, stock = rank_of(config, model_of(family), option), tiny.stock(model_of(family))
    turns = recorded(rank, TURNS)
    assert not rank.score(turns).rerouted.any()
    perturb(rank.policy)
    perturb(stock)

    _, scores = rank.backward(Batch(turns, {"weight": WEIGHTS}), lambda scores, _: scores.logprob)()

    expected = torch.cat([stock_with_experts(stock, turn, monkeypatch) for turn in turns])
    (expected * torch.from_numpy(WEIGHTS)).sum().backward()
    np.testing.assert_allclose(scores.logprob, expected.detach(), atol=1e-4, rtol=0)
    ours = {name: master.grad for name, master in rank.optimizer.masters.items()}
    assert relative_error(ours, {name: p.grad for name, p in stock.named_parameters()}) < 1e-4
    assert all(next(router.parameters()).grad.abs().max() > 1e-4 for router in routers(rank.policy))
    assert 0.1 < scores.rerouted.mean() < 1
    assert np.abs(rank.score(TURNS).logprob - scores.logprob).max() > 0.01


def test_a_prefix_that_was_routed_in_two_ways_is_not_shared(config, model_of):
    rank = rank_of(config, model_of("qwen3_moe"))
    (turn,) = recorded(rank, [tiny.turn([5, 6, 7], [8, 9])])
    turns = [turn, replace(turn, experts=(turn.experts + 1) % 4)]
    apart = np.concatenate([rank.score([one]).logprob for one in turns])
    np.testing.assert_allclose(rank.score(turns).logprob, apart, atol=1e-5)


@pytest.mark.parametrize(("family", "cache"), [("qwen3_moe", 1000), ("qwen3_moe", 70), ("qwen2_moe", 1000)])
def test_the_engine_reports_the_experts_that_the_trainer_would_choose(config, model_of, family, cache):
    rank = rank_of(config, model_of(family))
    options = load_config(config, [f"rollout.cache_tokens={cache}"]).rollout
    engine = BuiltinEngine(rank.policy, str, options, 64, ThreadPoolExecutor(1), experts=True)

    async def generate():
        return await asyncio.gather(*map(engine.generate, mixed_requests()))

    turns = asyncio.run(generate())
    for theirs, ours in zip(turns, recorded(rank, [replace(turn, experts=None) for turn in turns]), strict=True):
        np.testing.assert_array_equal(np.sort(theirs.experts), np.sort(ours.experts))


@pytest.mark.parametrize("mode", ["r2", "r3"])
def test_a_run_counts_the_choices_that_later_updates_would_have_changed(config, model_of, mode):
    options = [f"model={model_of('qwen3_moe')}", f"algorithm.router_replay={mode}", "optimizer.lr=0.02"]
    one, two = (again(config, str(n), *options, f"batch.updates={n}").metrics for n in (1, 2))
    assert all(line["routing_disagreement"] == 0 and line["logprob_gap"] < 1e-4 for line in one)
    assert all(line["routing_disagreement"] > 0 and line["logprob_gap"] < 1e-4 for line in two)
