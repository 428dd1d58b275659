"""Drafts change no sample, in either runner, whether they are right, wrong or in between."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from tests import tiny
from tests.engines.test_builtin import Bench, assert_stock_logprobs, mixed_requests
from treadle import InputError
from treadle.config import load_config
from treadle.engines.builtin.drafter import Drafter
from treadle.engines.sample import Sample
from treadle.records import Request


def draft_from(turns, requests, monkeypatch, mistakes=0.25):
    """Tiny models repeat too little, so drafts are taken from the samples to come, with some tokens spoiled."""
    rng, known = random.Random(0), {request.id: turn.ids for request, turn in zip(requests, turns, strict=True)}

    def drafts(_, samples, room):
        for sample in samples:
            most = min(room // len(samples) - 1, sample.request.max_tokens - len(sample.ids) - 1, rng.randrange(6))
            yield tuple(
                5 if rng.random() < mistakes else it for it in known[sample.request.id][len(sample.ids) :][:most]
            )

    monkeypatch.setattr(Drafter, "drafts", drafts)


def assert_same(turns, expected):
    for turn, other in zip(turns, expected, strict=True):
        assert (turn.ids, turn.finish_reason) == (other.ids, other.finish_reason)
        assert turn.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        np.testing.assert_array_equal(turn.experts, other.experts)


def assert_no_slot_is_lost(bench):
    slots = bench.engine.runner._blocks.slots
    assert slots.available == slots.capacity


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 70}])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_drafts_save_passes_and_change_no_sample(model_of, family, options, monkeypatch):
    on, off = (Bench(model_of(family), experts="moe" in family, speculate=it, **options) for it in (True, False))
    expected = off.generate(requests := mixed_requests())
    draft_from(expected, requests, monkeypatch)
    assert_same(on.generate(requests), expected)
    assert len(on.passes) < len(off.passes)
    assert_no_slot_is_lost(on)


def test_a_sample_that_stops_inside_its_draft_ends_there_and_can_be_continued(model_of, monkeypatch):
    on, off = (Bench(model_of("qwen3_moe"), experts=True, speculate=it) for it in (True, False))
    whole = Request("", (5, 6, 7), 0, 12, continues=True)
    (turn,) = off.generate([whole])
    draft_from([turn], [whole], monkeypatch, mistakes=0)
    for end in turn.ids[1:9]:
        asyncio.run(on.engine.flush())
        first = replace(whole, stop_ids=frozenset({end}))
        assert_same(turns := on.generate([first]), off.generate([first]))
        later = replace(whole, context=(*whole.context, *turns[0].ids, 9, 10), max_tokens=1)
        assert_same(on.generate([later]), off.generate([later]))
        assert_no_slot_is_lost(on)


@pytest.mark.slow
def test_the_paged_runner_goes_in_and_out_of_speculation(model_of, kernel_device, monkeypatch):
    from treadle.engines.builtin import paged

    on = Bench(model_of("qwen3_moe"), kernel_device, experts=True, speculate=True, max_running=3)
    monkeypatch.setenv("TREADLE_KERNELS", "torch")
    prompt = tiny.tokens(random.Random(0), 5)
    requests = [Request(str(n), prompt, n, length, 0.7) for n, length in enumerate([1, 4, 6])]
    expected = Bench(model_of("qwen3_moe"), experts=True).generate(requests)
    monkeypatch.setattr(paged, "ROOM", 4)
    draft_from(expected, requests, monkeypatch, mistakes=0.2)
    scheduler, samples = on.engine._scheduler, [Sample(request) for request in requests]
    joining, reasons, gains = [samples[2:], [], [], samples[:2]], {}, set()
    while len(reasons) < len(samples):
        for sample in joining.pop(0) if joining else ():
            scheduler.add(sample)
        before = len(samples[2].ids)
        reasons.update(scheduler.step(0))
        gains.add(len(samples[2].ids) - before)
    assert_same([sample.turn(reasons[sample]) for sample in samples], expected)
    assert max(gains) > 1
    assert_no_slot_is_lost(on)


def test_a_repeated_sample_is_drafted_from_the_first_until_the_cache_is_emptied(model_of):
    bench, request = Bench(model_of("llama")), Request("", (5, 6, 7), 0, 30)

    def passes():
        bench.passes.clear()
        assert_stock_logprobs(model_of("llama"), bench.generate([request]), 1)
        return list(bench.passes)

    first = passes()
    assert len(passes()) < len(first) / 3
    asyncio.run(bench.engine.flush())
    assert passes() == first


def test_a_draft_follows_the_last_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(300):
        texts = [tuple(rng.choices([0, 1, 0xD800], k=rng.randint(1, 12))) for _ in range(3)]
        samples = [Sample(Request("", text[:1], 0, 99), list(text[1:])) for text in texts]
        for own, draft in zip(texts, Drafter().drafts(samples, 15), strict=True):
            matches = [
                (length, order, end, text[end : end + min(length, 4)])
                for order, text in enumerate([*texts, own])
                for end in range(1, len(text))
                for length in range(1, min(end, len(own), 8) + 1)
                if text[end - length : end] == own[-length:]
            ]
            assert draft == (max(matches)[-1] if matches else ())


def test_a_server_cannot_be_asked_to_speculate():
    rollout = {"engine": "vllm", "devices": 1, "speculate": True}
    with pytest.raises(InputError, match=r"rollout\.speculate is for the built-in engine"):
        load_config({"model": "m", "data": {"train": "t"}, "rewards": ["math"], "rollout": rollout})
