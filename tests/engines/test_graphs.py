"""Decoding by replay. On a CPU a trace stands in for the graph: it too fixes Python's values and tensors' places."""

import asyncio
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests import tiny
from tests.engines.test_builtin import Bench, assert_stock_logprobs, mixed_requests
from treadle.accelerator import graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    def trace(self, function, inputs, strict):
        traced = make_fx(lambda *them: function(*them))(*inputs)
        return lambda: traced(*inputs)

    if request.param == "cpu":
        monkeypatch.setattr(graphs, "available", lambda _: True)
        monkeypatch.setattr(graphs.Recorder, "record", trace)
    return torch.device(request.param)


def long_requests():
    return [replace(request, max_tokens=request.max_tokens // 7 * 12 + 9) for request in mixed_requests()]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_replays_give_the_stock_models_logprobs_as_the_cache_grows_and_after_a_flush(model_of, family, device, caplog):
    bench = Bench(model_of(family), device)
    for _ in range(2):
        assert_stock_logprobs(model_of(family), bench.generate(long_requests()), 0.7)
        asyncio.run(bench.engine.flush())
    assert len(bench.passes) < bench.engine.passes and not caplog.text  # A replay calls no hook.


@pytest.mark.parametrize("fault", ["waits for the device", "keeps state in Python"])
def test_a_function_that_cannot_be_replayed_runs_eagerly(fault, device, caplog):
    def function(x):
        return x * (x.sum().item() if fault == "waits for the device" else n)

    cache = graphs.Graphs()
    for n in range(1, 10):
        assert cache.call(function, [torch.tensor([n], device=device)]).tolist() == [n * n]
    assert not cache.working and caplog.text.count("without CUDA graphs") == 1


def test_a_cpu_uses_none(model_of):
    bench = Bench(model_of("llama"), tiny.CPU)
    bench.generate(long_requests())
    assert len(bench.passes) == bench.engine.passes
