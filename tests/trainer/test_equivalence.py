"""The trainer against stock transformers, one sample at a time."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from tests import tiny
from treadle.accelerator import attention as kernels
from treadle.accelerator import matmul
from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.model import attention
from treadle.records import Batch
from treadle.trainer.torch.rank import TrainerRank

TEMPERATURE = 0.7
TURNS = tuple(tiny.tangled_turns())
WEIGHTS = np.random.default_rng(0).normal(size=sum(len(turn.ids) for turn in TURNS)).astype(np.float32) / 50


def rank_of(folder, *overrides, **keys):
    config = load_config({"model": folder, "data": {"train": "unread"}, "rewards": "f1", **keys}, overrides)
    return TrainerRank(trainer_spec(config, 1))


def gradients(folder, precision="fp32", **train):
    learner = rank_of(folder, f"sampling.temperature={TEMPERATURE}", precision=precision, train=train)
    _, scores = learner.backward(Batch(TURNS, {"weight": WEIGHTS}), lambda scores, _: scores.logprob)()
    np.testing.assert_allclose(learner.score(TURNS).logprob, scores.logprob, atol=1e-5)
    return scores, {name: master.grad.cpu() for name, master in learner.optimizer.masters.items()}


def stock_gradients(folder):
    model = tiny.stock(folder)
    logprob = torch.cat([tiny.stock_logprobs(model, t.context, t.ids, TEMPERATURE) for t in TURNS])
    whole = torch.cat([tiny.stock_distributions(model, t.context, t.ids, TEMPERATURE) for t in TURNS]).detach()
    (logprob * torch.from_numpy(WEIGHTS)).sum().backward()
    return logprob.detach(), -(whole.exp() * whole).sum(1), {name: p.grad for name, p in model.named_parameters()}


def assert_equals_stock(folder, **options):
    scores, ours = gradients(folder, **options)
    logprob, entropy, theirs = stock_gradients(folder)
    np.testing.assert_allclose(scores.logprob, logprob, atol=1e-4, rtol=0)
    np.testing.assert_allclose(scores.entropy, entropy, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    assert relative_error(ours, theirs) < 1e-4


def relative_error(ours, theirs):
    ours, theirs = (torch.cat([grads[name].flatten() for name in theirs]) for grads in (ours, theirs))
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("budget", [1, 40, 10_000])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_family_at_any_micro_batch_size(model_of, family, budget):
    assert_equals_stock(model_of(family), micro_batch_tokens=budget)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "qwen3_5_text", "qwen3_5_moe_text"])
def test_activation_checkpointing(model_of, family):
    assert_equals_stock(model_of(family), activation_checkpointing=True)


def test_activation_checkpointing_keeps_less(model_of):
    def kept(checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t):
            gradients(model_of("llama"), activation_checkpointing=checkpointing)
        return sum(sizes)

    assert kept(True) < kept(False) / 3


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_long_branches_attend_in_blocks(model_of, family, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 3)
    monkeypatch.setattr(attention, "FEW_QUERIES", 1)
    assert_equals_stock(model_of(family))


@pytest.mark.parametrize("choice", matmul.CHOICES)
def test_each_matmul_library(model_of, choice, monkeypatch):
    if choice != "default" and not matmul._has_onednn():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "choice", lambda: choice)
    assert_equals_stock(model_of("phi"), micro_batch_tokens=60)


@pytest.mark.parametrize("family", ["granite", "qwen3_5_text"])
def test_a_head_of_unknown_form_falls_back_to_whole_logits(model_of, family, monkeypatch, caplog):
    monkeypatch.setattr("treadle.model.policy.itertools", SimpleNamespace(product=lambda *_: [(3.0, None)]))
    assert_equals_stock(model_of(family))
    assert "whole logits are held" in caplog.text


def flash_attention_by_its_definition(q, k, v, starts_q, starts_k, max_q, max_k, *, scale, window_size, **options):
    assert starts_q.dtype == starts_k.dtype == torch.int32
    inspect.signature(varlen_attn).bind(q, k, v, starts_q, starts_k, max_q, max_k, **options)
    assert options.get("enable_gqa") or "enable_gqa" not in inspect.signature(varlen_attn).parameters
    assert (starts_q.diff().max(), starts_k.diff().max()) == (max_q, max_k)
    k, v = (heads.repeat_interleave(q.shape[1] // k.shape[1], 1) for heads in (k, v))
    left, right = window_size
    outputs = []
    for n in range(len(starts_q) - 1):
        for i in range(starts_q[n], starts_q[n + 1]):
            aligned = starts_k[n + 1] - (starts_q[n + 1] - i)
            seen = slice(starts_k[n] if left < 0 else max(starts_k[n], aligned - left), aligned + right + 1)
            weights = (torch.einsum("hd,khd->hk", q[i], k[seen]) * scale).softmax(1)
            outputs.append(torch.einsum("hk,khd->hd", weights, v[seen]))
    return torch.stack(outputs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_indexing_of_the_variable_length_call(model_of, family, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "has_ragged_attention", lambda *_: True)
    monkeypatch.setattr(kernels, "varlen_attn", flash_attention_by_its_definition)
    assert_equals_stock(model_of(family))
    assert "plain path" not in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_bf16_adds_up_gradients_in_fp32(model_of, family, device, caplog):
    scores, ours = gradients(model_of(family), "bf16", micro_batch_tokens=40)
    logprob, _, theirs = stock_gradients(model_of(family))
    assert {grad.dtype for grad in ours.values()} == {torch.float32}
    assert np.abs(scores.logprob - logprob.numpy()).mean() < 0.05
    assert relative_error(ours, theirs) < 0.1
    assert "plain path" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fp32_on_a_gpu(model_of, family):
    assert_equals_stock(model_of(family), micro_batch_tokens=40)
