"""fp16, whose loss is scaled."""

import numpy as np
import pytest
import torch

from tests.launch.test_layouts import overrides
from tests.launch.test_train import again
from tests.trainer.test_equivalence import TURNS, WEIGHTS, rank_of
from treadle.records import Batch
from treadle.trainer.loss_scale import loss_scales

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def update(model, precision, weights, factor=1.0):
    """Adam's first moment is a tenth of the gradient that it was given."""
    rank = rank_of(model, "optimizer.max_grad_norm=null", precision=precision)
    result = rank.update(Batch(TURNS, {"weight": weights}), lambda scores, _: factor * scores.logprob, 1)
    return result, torch.cat([it.flatten() for it in rank.optimizer.moments("exp_avg").values()]), rank


@DEVICES
@pytest.mark.parametrize(("weight", "factor"), [(1e-7, 1), (1, 1e6)], ids=["would vanish", "overflows"])
def test_the_gradient_is_that_of_fp32(model_of, weight, factor, device, caplog):
    ours, moment, rank = update(model_of("qwen3"), "fp16", WEIGHTS * weight, factor)
    exact, expected, _ = update(model_of("qwen3"), "fp32", WEIGHTS * weight, factor)
    assert (moment - expected).norm() < 0.02 * expected.norm() and rank.optimizer.updates == 1
    assert ours.grad_norm == pytest.approx(exact.grad_norm, rel=0.02) and ours.loss == pytest.approx(exact.loss, 0.05)
    assert ("overflowed fp16" in caplog.text) == (factor > 1)


def test_a_loss_that_no_scale_mends_changes_nothing(model_of):
    result, moment, rank = update(model_of("llama"), "fp16", WEIGHTS, float("nan"))
    assert np.isnan(result.grad_norm) and not moment.any() and rank.optimizer.updates == 0


def test_a_rehearsal_offloads_the_masters_again_after_an_export(model_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_REHEARSE", "1")
    rank = rank_of(model_of("llama"), "train.offload=true", precision="fp16")
    assert rank.export(tmp_path) is None
    assert not any(master.untyped_storage().nbytes() for master in rank.optimizer.masters.values())


def test_the_scale_depends_on_no_split_of_the_batch():
    rng = np.random.default_rng(0)
    for _ in range(50):
        weights = (rng.normal(size=9) * 10.0 ** rng.integers(-12, 3)).astype(np.float32)
        shares, asked = np.split(weights, np.sort(rng.integers(0, 10, 3))), []
        for share in shares:
            next(loss_scales(share, lambda it, asked=asked: asked.append(it) or it))
        scale = next(loss_scales(weights, int))
        assert {next(loss_scales(share, lambda _, asked=asked: max(asked))) for share in shares} == {scale}
        assert 1 / 8 <= scale * np.abs(weights).max() < 1 / 4


@pytest.mark.parallel
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["torch 2", "megatron 2 pipeline=2"])
def test_several_ranks_in_a_whole_run(cluster, config, layout):
    ours = again(config, "ranks", "precision=fp16", "steps=2", *overrides(layout)).metrics
    alone = again(config, "alone", "precision=fp16", "steps=1").metrics
    assert ours[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=0.02)
    assert all(line["logprob_gap"] < 0.01 and line["grad_norm"] > 0 for line in ours)
