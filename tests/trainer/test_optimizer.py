import pytest
import torch
from torch import nn

from treadle.config.schema import OptimizerConfig
from treadle.trainer.rank import learning_rate
from treadle.trainer.torch.optimizer import TorchOptimizer


def test_small_updates_add_up_under_bf16():
    master = torch.full((1, 1), 0.02)
    weight = nn.Parameter(master.bfloat16())
    optimizer = TorchOptimizer({"w": weight}, {"w": master}, OptimizerConfig())
    for _ in range(100):
        (-weight).sum().backward()
        optimizer.step(1e-6)
    assert master.item() - 0.02 == pytest.approx(1e-4, rel=1e-2)
    assert weight.item() == master.bfloat16().item() != torch.tensor(0.02).bfloat16().item()


def test_it_is_torchs_adamw_with_clipping_even_through_a_step_without_gradients():
    torch.manual_seed(0)
    ours, theirs = nn.Linear(5, 3), nn.Linear(5, 3)
    theirs.load_state_dict(ours.state_dict())
    config = OptimizerConfig(weight_decay=0.1, betas=(0.8, 0.9), eps=1e-3, max_grad_norm=2)
    optimizer = TorchOptimizer(dict(ours.named_parameters()), {}, config)
    groups = [{"params": [theirs.weight], "weight_decay": 0.1}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-3)
    for scale in (10, 0.01, 0, 3):
        x = torch.randn(4, 5)
        (scale * theirs(x)).sum().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 2)
        adamw.step()
        adamw.zero_grad()
        if scale:
            (scale * ours(x)).sum().backward()
        assert optimizer.step(0.01) == pytest.approx(norm.item())
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_reaches_neither_weights_nor_moments(bad):
    weight = nn.Parameter(torch.ones(2))
    optimizer = TorchOptimizer({"w": weight}, {}, OptimizerConfig(max_grad_norm=None))
    weight.grad = torch.tensor([1.0, bad])
    assert not torch.tensor(optimizer.step(0.1)).isfinite()
    assert weight.tolist() == [1, 1]
    weight.sum().backward()
    optimizer.step(0.1)
    assert weight.tolist() == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup": 2}, [0.5, 1, 1, 1]),
        ({"warmup": 0.5, "schedule": "linear"}, [0.5, 1, 1, 0.5]),
        ({"warmup": 8, "schedule": "cosine"}, [0.125, 0.25, 0.375, 0.5]),
        ({"schedule": "linear", "min_lr": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(options, expected):
    rates = [learning_rate(OptimizerConfig(lr=1, **options), step, 4) for step in (1, 2, 3, 4)]
    assert rates == pytest.approx(expected, abs=1e-6)
