import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.algorithms.divergence import jsd_terms
from treadle.model import head
from treadle.model.head import Head, TeacherDistribution


def test_the_temperature_divides_the_logits():
    scores = Head(torch.eye(2), temperature=0.5).score(torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    assert scores.logprob.item() == pytest.approx(-0.126928, abs=1e-6)


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, 2.0)])
def test_slices_give_what_whole_logits_do(scale, softcap, monkeypatch):
    monkeypatch.setattr(head, "tile_elements", lambda _: 1)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(*shape, requires_grad=True) for shape in [(6, 8), (700, 8), (700,)]]
    targets, upstream = torch.tensor([0, 255, 256, 511, 512, 699]), torch.randn(6)
    logits = scale * (hidden @ weight.T + bias)
    whole = torch.distributions.Categorical(logits=(softcap * (logits / softcap).tanh() if softcap else logits) / 0.7)

    scores = Head(weight, bias, scale, softcap, 0.7).score(hidden, targets)

    torch.testing.assert_close((scores.logprob, scores.entropy), (whole.log_prob(targets), whole.entropy()))
    torch.testing.assert_close(
        *(torch.autograd.grad(p, inputs, upstream) for p in (scores.logprob, whole.log_prob(targets)))
    )


def test_no_tensor_is_as_large_as_tokens_times_vocabulary():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(1000, 4, requires_grad=True), torch.randn(30_000, 4, requires_grad=True)
    with Watch():
        teacher = TeacherDistribution(
            Head(torch.randn(30_000, 6)), torch.randn(1000, 6), functools.partial(jsd_terms, beta=0.5)
        )
        scores = Head(weight).score(hidden, torch.arange(1000), Head(weight).top_k(hidden, 9), teacher)
        sum(values.sum() for values in scores.columns().values()).backward()
    assert 0 < max(sizes) <= 1000 * 30_000 / 25


@pytest.mark.parametrize(("room", "matmuls"), [(0, 18), (6 * 256, 14), (6 * 700, 6)])
def test_kept_slices_are_computed_once_and_change_no_bit(room, matmuls, monkeypatch):
    monkeypatch.setattr(head, "tile_elements", lambda _: 1)
    product, calls = head.product, []
    monkeypatch.setattr(head, "product", lambda *factors: calls.append(0) or product(*factors))

    def distil(room):
        monkeypatch.setattr(head, "kept_logits", lambda _: room)
        torch.manual_seed(0)
        inputs = hidden, weight = [torch.randn(*shape, requires_grad=True) for shape in [(6, 8), (700, 8)]]
        terms = functools.partial(jsd_terms, beta=0.5)
        teacher = TeacherDistribution(Head(torch.randn(700, 4)), torch.randn(6, 4), terms)
        columns = Head(weight, softcap=3.0).score(hidden, torch.arange(6), teacher=teacher).columns().values()
        return *columns, *torch.autograd.grad(sum(map(torch.sum, columns)), inputs)

    results = distil(room)
    assert len(calls) == matmuls
    torch.testing.assert_close(results, distil(0), rtol=0, atol=0)


def test_the_likeliest_ids_across_slices(monkeypatch):
    monkeypatch.setattr(head, "tile_elements", lambda _: 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 8), torch.randn(700, 8)
    for count in (3, 300):
        assert Head(weight).top_k(hidden, count).equal((hidden @ weight.T).topk(count).indices)
