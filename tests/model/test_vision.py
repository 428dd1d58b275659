"""Images in the trainer and the built-in engine, against stock transformers on one sample's pixel values at a time."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import tiny, tiny_vision
from tests.engines.test_builtin import Bench
from tests.trainer.test_equivalence import rank_of, relative_error
from treadle import InputError
from treadle.algorithms.packing import pack
from treadle.engines.builtin import kv_cache
from treadle.engines.builtin.paged import PagedRunner
from treadle.images import with_placeholders
from treadle.model.vision import Vision
from treadle.records import Batch, Request

EACH_FAMILY = pytest.mark.parametrize("family", tiny_vision.FAMILIES)


def batch_of(folder):
    """One of its turns has sampled the placeholder of images."""
    first, *others = tiny_vision.turns(folder)
    turns = (replace(first, ids=(tiny_vision.PLACEHOLDER, 7)), *others)
    weights = np.random.default_rng(0).normal(size=sum(len(turn.ids) for turn in turns)).astype(np.float32) / 50
    return Batch(turns, {"weight": weights})


def stock_results(folder, batch):
    model = tiny_vision.stock(folder)
    logprob = torch.cat([tiny_vision.stock_logprobs(model, turn.context, turn.ids) for turn in batch.turns])
    (logprob * torch.from_numpy(batch.columns["weight"])).sum().backward()
    return logprob.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture
def encoded(monkeypatch):
    """The images that any tower has encoded."""
    seen, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, image: (seen.append(image), encode(self, image))[1])
    return seen


@pytest.mark.parametrize(
    "train",
    [
        {"vision": "train"},
        {"vision": "train", "micro_batch_tokens": 1, "activation_checkpointing": True},
        {"micro_batch_tokens": 40},
    ],
)
@pytest.mark.parametrize("family", tiny_vision.SHAPES)
def test_logprobs_and_gradients_are_the_stock_models(model_of, family, train, caplog):
    folder = model_of(family)
    batch, rank = pickle.loads(pickle.dumps(batch_of(folder))), rank_of(folder, precision="fp32", train=train)
    _, scores = rank.backward(batch, lambda scores, _: scores.logprob)()
    logprob, theirs = stock_results(folder, batch)
    np.testing.assert_allclose(scores.logprob, logprob, atol=1e-4, rtol=0)
    ours = {name: master.grad for name, master in rank.optimizer.masters.items()}
    in_text_model = {name for name in theirs if any(it in name for it in ("language_model", "text_model", "lm_head"))}
    assert ours.keys() == (theirs.keys() if "vision" in train else in_text_model) and in_text_model < theirs.keys()
    for names in filter(None, (in_text_model, ours.keys() - in_text_model)):
        assert relative_error(ours, {name: theirs[name] for name in names}) < 1e-4
    assert "plain path" not in caplog.text


def test_the_same_ids_with_other_images_share_only_the_text_before_them(model_of):
    first, second = tiny_vision.contexts(model_of("qwen3_vl"))[:2]
    assert with_placeholders(first) == with_placeholders(second)
    (packed,) = pack([tiny.turn(it, (5,)) for it in (first, second, first)], 1000)
    before = with_placeholders(first).index(tiny_vision.PLACEHOLDER)
    assert [branch.length for branch in packed.branches] == [len(first), len(first) - before]


def test_a_frozen_tower_encodes_a_group_once_however_it_is_split(model_of, encoded):
    folder = model_of("qwen3_vl")
    turns = [tiny.turn(context, (5 + n, 6)) for context in tiny_vision.contexts(folder)[:2] for n in range(4)]
    rank_of(folder, train={"micro_batch_tokens": 1}).score(turns)
    assert len(encoded) == 2


def requests_of(folder):
    return [Request(str(n), context, n, 2 + n % 4) for n, context in enumerate(tiny_vision.contexts(folder) * 2)]


def assert_stock_logprobs(folder, turns):
    model = tiny_vision.stock(folder)
    for turn in turns:
        expected = tiny_vision.stock_logprobs(model, turn.context, turn.ids)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("chunk", [9, 4096])
@EACH_FAMILY
def test_the_engine_samples_from_the_stock_model(model_of, family, chunk, monkeypatch):
    monkeypatch.setattr(kv_cache, "PREFILL_TOKENS", chunk)
    bench, requests = Bench(model_of(family), longest=128), requests_of(model_of(family))
    assert_stock_logprobs(model_of(family), [*bench.generate(requests[:1]), *bench.generate(requests)])


@EACH_FAMILY
def test_the_engine_encodes_an_image_once_for_its_group(model_of, family, encoded):
    context = tiny_vision.contexts(model_of(family))[0]
    Bench(model_of(family)).generate([Request(str(n), context, n, 3) for n in range(4)])
    assert len(encoded) == 1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_paged_runner_does_too(model_of, family, kernel_device):
    bench = Bench(model_of(family), kernel_device, max_running=4)
    assert isinstance(bench.engine.runner, PagedRunner)
    assert_stock_logprobs(model_of(family), bench.generate(requests_of(model_of(family))[:3]))


def test_a_model_with_no_tower_refuses_them(model_of):
    with pytest.raises(InputError, match="reads no images"):
        rank_of(model_of("llama")).score(tiny_vision.turns(model_of("qwen3_vl")))
