import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests import tiny
from treadle import InputError
from treadle.accelerator import matmul
from treadle.config.roles import RolloutConfig
from treadle.engines.builtin import kv_cache, packed
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.model.loading import find_model, load_policy
from treadle.records import Request

BOTH_PATHS = pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])


class Bench:
    """An engine, and the number of tokens in each of its forward passes."""

    def __init__(self, folder, device=tiny.CPU, longest=64, experts=False, **options):
        source = find_model(folder)
        self.policy, self.text = load_policy(source, torch.float32, device), source.tokenizer.decode
        self.engine = BuiltinEngine(
            self.policy,
            self.text,
            RolloutConfig(**options),
            longest,
            ThreadPoolExecutor(1),
            experts=experts,
            tokenizer=source.tokenizer,
        )
        self.passes = []
        embedding = self.policy.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: self.passes.append(inputs[0].numel()))

    def generate(self, requests):
        async def all_at_once():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return asyncio.run(all_at_once())

    async def after_passes(self, count):
        while len(self.passes) < count:
            await asyncio.sleep(0)


def mixed_requests():
    rng = random.Random(0)
    system = tiny.tokens(rng, 6)
    prompts = [system + tiny.tokens(rng, 20)] * 10 + [system + tiny.tokens(rng, 2)] * 3 + [system[:3], (9,)]
    return [Request(str(n), prompt, n, rng.randint(1, 20), temperature=0.7) for n, prompt in enumerate(prompts)]


def assert_stock_logprobs(folder, turns, temperature):
    model = tiny.stock(folder)
    for turn in turns:
        expected = tiny.stock_logprobs(model, turn.context, turn.ids, temperature)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_are_the_stock_models(model_of, family, device):
    turns = Bench(model_of(family), torch.device(device)).generate(requests := mixed_requests())
    assert [len(turn.ids) for turn in turns] == [request.max_tokens for request in requests]
    assert_stock_logprobs(model_of(family), turns, 0.7)


@BOTH_PATHS
def test_greedy_is_stock_generate(model_of, family):
    (turn,) = Bench(model_of(family)).generate([Request("", (5, 6, 7), 0, 12, 0, stop_ids=frozenset({tiny.EOS}))])
    expected = tiny.stock(model_of(family)).generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=12)
    assert list(turn.ids) == expected[0, 3:].tolist()


@pytest.mark.parametrize(
    "options", [{"max_running": 1}, {"max_running": 4}, {"cache_tokens": 46}, {"cache_tokens": 90}]
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_small_batch_or_cache_changes_no_sample(model_of, family, options, monkeypatch):
    roomy = Bench(model_of(family)).generate(mixed_requests())
    monkeypatch.setattr(kv_cache, "HEADROOM", 1)
    monkeypatch.setattr(kv_cache, "PREFILL_TOKENS", 8)
    monkeypatch.setattr(packed, "SHORT_ROW", 1)
    cramped = Bench(model_of(family), longest=46, **options).generate(mixed_requests())
    assert [turn.ids for turn in cramped] == [turn.ids for turn in roomy]
    assert_stock_logprobs(model_of(family), cramped, 0.7)


def test_a_prompt_is_computed_and_stored_once_and_finished_samples_leave(model_of):
    # Four copies of the prompt would not fit in this cache.
    bench = Bench(model_of("llama"), cache_tokens=70, speculate=False)
    bench.generate([Request(str(n), tuple(range(10, 50)), n, length) for n, length in enumerate([1, 2, 2, 4])])
    assert bench.passes == [39 + 4, 3, 1, 1]


def test_a_later_turn_computes_only_what_is_new_even_in_a_tight_cache(model_of):
    bench = Bench(model_of("llama"), cache_tokens=64, speculate=False)
    first = Request("", tuple(range(10, 30)), 0, 8, continues=True)
    for seed in range(6):
        turn = bench.generate([replace(first, id=str(n), seed=seed + n) for n in range(3)])[0]
        bench.passes.clear()
        later = bench.generate([replace(first, context=(*turn.context, *turn.ids, 7, 8))])
        assert bench.passes[0] == 3
        assert_stock_logprobs(model_of("llama"), later, 1)


def test_the_plain_path_computes_a_prompt_once_too(model_of):
    bench = Bench(model_of("qwen3_5_text"))
    bench.generate([Request(str(n), tuple(range(10, 50)), n, length) for n, length in enumerate([1, 2, 2, 4])])
    assert bench.passes == [40, 3, 1, 1]


@BOTH_PATHS
def test_requests_join_abort_and_cancel_in_flight(model_of, family):
    bench = Bench(model_of(family), longest=1000, speculate=False)
    long, late = Request("long", (5, 6, 7), 0, 900), Request("late", (5, 6, 8), 1, 5)

    async def play():
        aborted = asyncio.create_task(bench.engine.generate(long))
        cancelled = asyncio.create_task(bench.engine.generate(replace(long, id="other", seed=2)))
        await bench.after_passes(3)
        cancelled.cancel()
        joined = await bench.engine.generate(late)
        assert not aborted.done()
        await bench.engine.abort("long")
        await bench.engine.abort("unknown")
        return joined, await aborted

    joined, aborted = asyncio.run(play())
    assert aborted.finish_reason == "abort" and 5 < len(aborted.ids) < 20
    bench.passes.clear()
    alone = bench.generate([late]) + bench.generate([replace(long, max_tokens=len(aborted.ids))])
    assert [turn.ids for turn in alone] == [joined.ids, aborted.ids]
    assert bench.passes[-1] == 1  # The cancelled one is gone too.


@BOTH_PATHS
@pytest.mark.parametrize("library", matmul.CHOICES if matmul._has_onednn() else ["default"])
def test_new_weights_reach_running_samples_and_no_old_prefix_survives(model_of, family, library, monkeypatch):
    monkeypatch.setattr(matmul, "choice", lambda: library)  # With oneDNN, the engine has packed copies to forget.
    bench, request = Bench(model_of(family)), Request("", tuple(range(10, 30)), 0, 20)
    newer = tiny.stock(model_of(family))
    with torch.no_grad():
        for parameter in newer.parameters():
            parameter.mul_(0.9)

    async def play():
        running = asyncio.create_task(bench.engine.generate(request))
        await bench.after_passes(3)
        await bench.engine.serve(7)
        bench.policy.model.load_state_dict(newer.state_dict())
        return await running, await bench.engine.generate(request)

    straddling, fresh = asyncio.run(play())
    change = straddling.versions.index(7)
    assert change > 0 and set(straddling.versions[:change]) == {0} and set(fresh.versions) == {7}
    for turn, start in [(straddling, change), (fresh, 0)]:
        expected = tiny.stock_logprobs(newer, turn.context, turn.ids).tolist()
        assert turn.logprobs[start:] == pytest.approx(expected[start:], abs=1e-4)


def test_stop_ids_and_strings(model_of):
    bench, free = Bench(model_of("llama")), Request("", (5, 6, 7), 3, 40)
    ids = bench.generate([free])[0].ids
    at = next(n for n in range(2, 38) if bench.text(ids[n : n + 2]).isascii() and ids.index(ids[n]) == n)
    for request, length, reason in [
        (free, 40, "length"),
        (replace(free, stop_ids=frozenset({1, ids[at]})), at + 1, "stop"),
        (replace(free, stop_ids=frozenset({1, ids[at]}), max_tokens=at + 1), at + 1, "stop"),
        (replace(free, stop=("never said", bench.text(ids[at : at + 2]))), at + 2, "stop"),
    ]:
        (turn,) = bench.generate([request])
        assert (turn.ids, turn.finish_reason) == (ids[:length], reason)


@pytest.mark.parametrize("context", [(), (tiny.VOCABULARY,), (-1,), (5,) * 60])
def test_a_bad_request_harms_no_other(model_of, context):
    engine = Bench(model_of("llama")).engine

    async def play():
        requests = [Request("good", (5,), 0, 5), Request("bad", context, 0, 5)]
        return await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)

    good, bad = asyncio.run(play())
    assert len(good.ids) == 5 and isinstance(bad, InputError)


def test_a_pass_that_breaks_fails_its_requests_and_the_engine_carries_on(model_of):
    bench = Bench(model_of("llama"))
    with bench.policy.model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        bench.generate(mixed_requests())
    assert_stock_logprobs(model_of("llama"), bench.generate(mixed_requests()), 0.7)


def test_a_cache_too_small_for_one_request_is_refused(model_of):
    with pytest.raises(InputError, match=r"rollout\.cache_tokens allows a KV cache of 10 tokens"):
        Bench(model_of("llama"), cache_tokens=10)
