"""The GPU's runner, against stock transformers and the plain runner's samples."""

import asyncio
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests import tiny
from tests.accelerator import devices
from tests.engines.test_builtin import Bench, assert_stock_logprobs
from treadle.accelerator.kernels import layers, paged_attention, sampling
from treadle.engines.builtin import kv_cache, paged
from treadle.engines.builtin.packed import PackedRunner
from treadle.engines.sample import Sample
from treadle.records import Request

SLOW = pytest.mark.slow


@pytest.fixture
def benches(kernel_device, model_of, monkeypatch):
    """A family's engine on the kernels and with graphs, and the same on the plain path of a CPU."""

    def make(family="llama", **options):
        ours = Bench(model_of(family), kernel_device, **options)
        with monkeypatch.context() as patch:
            patch.setenv("TREADLE_KERNELS", "torch")
            return ours, Bench(model_of(family), experts=options.get("experts", False))

    return make


def few_requests(**options):
    rng = random.Random(0)
    prompt = tiny.tokens(rng, 9)
    prompts, lengths = [prompt, (9,), prompt], [1, 2, 3]
    return [Request(str(n), it, n, lengths[n], 0.7, **options) for n, it in enumerate(prompts)]


def ids(turns):
    return [turn.ids for turn in turns]


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("qwen3_moe", {"RMSNorm", "Attention", "Experts"}),
        ("gemma2", {"RMSNorm", "Attention", "MLP"}),
        ("gpt_oss", {"Experts"}),
        ("gpt2", set()),
        pytest.param("llama", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("qwen3", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("qwen2", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("mistral", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("mixtral", {"RMSNorm", "Attention", "Experts"}, marks=SLOW),
        pytest.param("gemma3_text", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("granite", {"RMSNorm", "Attention", "MLP"}, marks=SLOW),
        pytest.param("granitemoe", {"RMSNorm", "Attention", "Experts"}, marks=SLOW),
        pytest.param("deepseek_v3", {"Experts"}, marks=SLOW),
        pytest.param("phi", set(), marks=SLOW),
    ],
)
def test_each_family_gives_the_plain_samples_with_every_pass_a_replay(benches, model_of, family, fused, caplog):
    ours, plain = benches(family)
    turns, runner = ours.generate(few_requests()), ours.engine.runner
    assert ids(turns) == ids(plain.generate(few_requests())) and "treadle" not in caplog.text
    assert_stock_logprobs(model_of(family), turns, 0.7)
    assert runner.graphs.replays == ours.engine.passes
    kinds = {type(module).__name__ for module, _ in runner._fusion._forwards}
    assert len(kinds) == len(fused) and all(kind.endswith(tuple(fused)) for kind in kinds)
    assert not any("forward" in vars(module) for module in ours.policy.modules())


def test_graphs_outlive_the_cache_and_see_new_weights_until_those_move(benches):
    (ours, plain), requests = benches(), [Request("", (5, 6, 7), 0, 2)]
    ours.generate(requests)
    runner, taken = ours.engine.runner, []
    for moves, recordings in [(False, 1), (True, 2)]:
        taken += runner._cache._tensors  # So that the next cache is elsewhere.
        asyncio.run(ours.engine.serve(1))
        assert not runner._cache._tensors
        for bench in (ours, plain):
            for parameter in bench.policy.parameters():
                parameter.data = parameter.data * 0.9 if moves else parameter.data.mul_(0.9)
        asyncio.run(plain.engine.serve(1))
        (turn,), (expected,) = ours.generate(requests), plain.generate(requests)
        assert turn.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert runner.graphs.recordings == recordings


def test_a_tight_cache_and_chunked_prefill_change_no_sample(benches, model_of, monkeypatch):
    ours, plain = benches(longest=14, cache_tokens=14)
    requests = [replace(request, max_tokens=4, top_p=0.9) for request in few_requests()]
    expected, admitted = plain.generate(requests), []
    monkeypatch.setattr(kv_cache, "HEADROOM", 1)
    monkeypatch.setattr(kv_cache, "PREFILL_TOKENS", 3)
    seat = ours.engine.runner._seat
    monkeypatch.setattr(ours.engine.runner, "_seat", lambda samples: (admitted.extend(samples), seat(samples)))
    turns = ours.generate(requests)
    assert ids(turns) == ids(expected) and len(admitted) > len(requests)  # Some gave way, and came back.
    assert ours.passes[:3] == [3, 3, 2]
    assert_stock_logprobs(model_of("llama"), turns, 0.7)


def test_stops_alternatives_experts_and_later_turns_are_the_plain_paths(benches):
    ours, plain = benches("qwen3_moe", experts=True)
    first = Request("", (5, 6, 7, 8), 0, 9, alternatives=3, continues=True)
    first = replace(first, stop_ids=frozenset(plain.generate([first])[0].ids[1:2]))
    for _ in range(2):
        requests = [first, replace(first, id="other", seed=1, max_tokens=1, alternatives=0)]
        ours.passes.clear()
        turns, expected = ours.generate(requests), plain.generate(requests)
        for turn, other in zip(turns, expected, strict=True):
            assert (turn.ids, turn.finish_reason) == (other.ids, other.finish_reason)
            np.testing.assert_array_equal(turn.experts, other.experts)
            np.testing.assert_allclose(turn.alternatives, other.alternatives, atol=1e-4)
        first = replace(first, context=(*first.context, *turns[0].ids, 10, 11), max_tokens=2)
    assert ours.passes[0] == 1  # Of the second turn's prefix, only the 10 was new.


def test_a_flush_in_flight_loses_no_token_and_keeps_none_of_the_old_weights(benches):
    ours, plain = benches()
    scheduler, sample = ours.engine._scheduler, Sample(Request("", (5, 6, 7), 0, 3))
    scheduler.add(sample)
    scheduler.step(0), scheduler.step(0)
    scheduler.flush()
    while not scheduler.step(1):
        pass
    assert sample.versions == [0, 1, 1] and [tuple(sample.ids)] == ids(plain.generate([sample.request]))


def test_the_host_launches_a_pass_and_then_waits_once_for_the_one_before(benches):
    ours, _ = benches("qwen3_moe")
    ours.engine.runner.graphs.working = False  # So that every operation is seen.
    for request in few_requests(top_p=0.9):
        ours.engine._scheduler.add(Sample(replace(request, max_tokens=9)))
    by_pass = []
    with devices.counted_waits() as waits:
        for _ in range(3):
            ours.engine._scheduler.step(0)
            by_pass.append(list(waits))
    assert by_pass == [[], ["download"], ["download"] * 2]


def test_what_the_host_sends_for_a_pass_does_not_grow_with_the_length(benches, monkeypatch):
    ours, _ = benches(longest=9000, cache_tokens=40000)
    scheduler, runner, sent = ours.engine._scheduler, ours.engine.runner, []
    monkeypatch.setattr(runner, "_prefill", lambda _: None)
    monkeypatch.setattr(runner.graphs, "call", lambda _, inputs: (None, torch.zeros(2, 8)))
    monkeypatch.setattr(
        paged, "upload", lambda array, device: sent.append(array.nbytes) or torch.tensor(array).to(device)
    )
    by_length = []
    for length in (10, 8000):
        scheduler.reset()
        for n in range(8):
            scheduler.add(Sample(Request(str(n), (3 + n // 4,) * length, n, 99)))
        for _ in range(6):
            sent.clear()
            scheduler.step(0)
        by_length.append(list(sent))
    assert by_length == [[paged.FIELDS * 8 * 8]] * 2


@pytest.mark.parametrize(
    ("module", "name", "fault", "note"),
    [
        (paged_attention, "attend", "wrong", "without paged attention, which is correct but slower, because it is 0.1"),
        (sampling, "sample", "raises", "sampling kernel, .* it failed with OSError: ptxas is missing"),
        (layers, "gated", "wrong", "without the fused activation"),
    ],
)
def test_a_kernel_that_fails_to_build_or_to_agree_is_dropped(benches, module, name, fault, note, monkeypatch, caplog):
    right = getattr(module, name)

    def faulty(*args):
        if fault == "raises":
            raise RuntimeError("at 12:4:") from OSError("ptxas is missing")
        return 1.1 * right(*args)

    monkeypatch.setattr(module, name, faulty)
    (ours, plain), requests = benches(), [Request("", (5, 6, 7), 0, 1)]
    assert len(caplog.messages) == 1 and re.search(note, caplog.text)
    assert isinstance(ours.engine.runner, paged.PagedRunner if module is layers else PackedRunner)
    assert ours.generate(requests)[0].logprobs == pytest.approx(plain.generate(requests)[0].logprobs, abs=1e-4)
