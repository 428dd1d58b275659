"""The CPU's fused layers and matmuls, against transformers' modules and torch's own."""

import pytest
import torch
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm, apply_rotary_pos_emb

from treadle.accelerator import layers, matmul
from treadle.accelerator.device import exp


@pytest.mark.parametrize("trains", [True, False])
def test_a_norm_and_a_rotation_have_the_stock_values_and_gradients(trains):
    torch.manual_seed(0)
    stock, x = Gemma2RMSNorm(8, eps=0.1), torch.randn(5, 3, 8, requires_grad=True)
    stock.weight = nn.Parameter(torch.randn(8), requires_grad=trains)
    cos, sin, upstream = torch.randn(5, 8), torch.randn(5, 8), torch.randn(5, 3, 8)
    norm, inputs = layers.Norm(stock.weight, 0.1, 1.0), [x, stock.weight][: 1 + trains]
    ours, expected = layers.rotary(x, cos, sin, norm), apply_rotary_pos_emb(stock(x), x, cos, sin)[0]
    torch.testing.assert_close(*((it, *torch.autograd.grad(it, inputs, upstream)) for it in (ours, expected)))
    with torch.no_grad():
        assert layers.rotary(x, cos, sin, norm).equal(ours)


@pytest.mark.parametrize("padding", [None, 0, 3])
def test_an_embedding_adds_up_the_stock_gradient(padding):
    torch.manual_seed(0)
    stock = nn.Embedding(5, 4, padding)
    weight = nn.Parameter(stock.weight.detach().clone())
    for ids, upstream in zip(torch.randint(5, (3, 2, 6)), torch.randn(3, 2, 6, 4), strict=True):
        layers.embedding(ids, weight, padding).backward(upstream)
        stock(ids).backward(upstream)
    torch.testing.assert_close(weight.grad, stock.weight.grad)


@pytest.mark.parametrize("library", matmul.CHOICES)
def test_gradients_add_up_in_place_and_packed_layers_share_a_matmul(library, monkeypatch):
    monkeypatch.setattr(matmul, "choice", lambda: library)
    torch.manual_seed(0)
    ours = nn.ModuleList([nn.Linear(8, 6), nn.Linear(8, 4, bias=False)])
    stock, batches = nn.ModuleList([nn.Linear(8, 6), nn.Linear(8, 4, bias=False)]), torch.randn(3, 1, 5, 8)
    stock.load_state_dict(ours.state_dict())
    matmul.use_fastest(ours)
    for x in batches:
        for model in (ours, stock):
            sum(it.square().sum() for it in matmul.linears(x, *model)).backward()
    torch.testing.assert_close(*([it.grad for it in model.parameters()] for model in (ours, stock)))
    packed = matmul.Packed(1 << 20)
    with torch.no_grad(), packed.in_use():
        torch.testing.assert_close(list(matmul.linears(x, *ours)), [layer(x) for layer in stock])
    assert (packed.joined(tuple(ours)) is None) == (library == "default")


def test_in_bf16_a_norm_and_a_biased_layer_round_once(monkeypatch):
    monkeypatch.setattr(matmul, "choice", lambda: "onednn")
    torch.manual_seed(0)
    stock, x = Gemma2RMSNorm(64).bfloat16(), torch.randn(5, 64).bfloat16()
    nn.init.normal_(stock.weight)
    assert layers.rms_norm(x, layers.Norm(stock.weight, stock.eps, 1.0)).equal(stock(x))
    ours = nn.ModuleList([nn.Linear(64, 32), nn.Linear(64, 16, bias=False)]).bfloat16()
    expected = ours[0](x)
    matmul.use_fastest(ours)
    with torch.no_grad(), matmul.Packed(1 << 20).in_use():
        assert matmul.linears(x, *ours)[0].equal(expected)


def test_exp_has_torchs_values_and_gradient():
    x = torch.tensor([-torch.inf, -1e4, *torch.linspace(-80, 1, 500)], requires_grad=True)
    results = ((it, *torch.autograd.grad(it.sum(), x)) for it in (exp(x), x.exp()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=0)
