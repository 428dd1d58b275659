"""Adapters and vision-language models under the torch back end's layouts, on four gloo ranks, against one process."""

import numpy as np
import pytest
import torch

from tests import tiny_vision
from tests.launch.test_train import again, weights
from tests.model.test_dequantize import shipped
from tests.model.test_lora import EXPERTS
from tests.model.test_vision import batch_of
from tests.trainer.test_parallel import MORE, Either, assert_same_step, build, configure, served
from tests.trainer.test_sharded import BATCH, logprob
from treadle.launch.specs import trainer_spec
from treadle.trainer.torch.rank import TrainerRank

pytestmark = MORE
LORA = "train.lora.rank=4"


@pytest.fixture(scope="module")
def ranks(cluster):
    return cluster.reserve(4).start(Either, role="train", backend="gloo")


@pytest.mark.parametrize(
    ("family", "teacher", "layout"),
    [
        ("qwen3_5", "qwen3_5", "tensor=2"),
        ("qwen2_5_vl", "qwen3_5", "tensor=2 activation_checkpointing=true"),
        ("qwen2", "qwen2", "tensor=2 context=2"),
        ("qwen3_moe", "qwen3", "tensor=2 expert=2"),
        ("deepseek_v3", "deepseek_v3", "tensor=2 shards=2"),
    ],
)
def test_adapters_with_tensor_parallelism_distil_as_one_process_does(
    ranks, model_of, family, teacher, layout, monkeypatch
):
    if family in tiny_vision.SHAPES:
        monkeypatch.setattr("tests.tiny.stock", tiny_vision.stock)
    assert_same_step(ranks, configure(model_of(family), model_of(teacher), "jsd", f"torch {layout}", LORA))


def assert_same_updates(ranks, config, batch, tolerance=1e-4):
    """Two, since the first gives an adapter's A no gradient."""
    single = config.updated({"train.devices": 1, "train.tensor": 1, "train.context": 1})
    alone, learner = TrainerRank(trainer_spec(single, 20)), build(ranks, config)
    for step in (1, 2):
        expected, found = alone.update(batch, logprob, step), learner.update(batch, logprob, step)
        np.testing.assert_allclose(found.scores.logprob, expected.scores.logprob, atol=tolerance * 3)
        assert found.grad_norm == pytest.approx(expected.grad_norm, rel=tolerance)
    torch.testing.assert_close(served(ranks), dict(alone.stream()), atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("trained", [[], [LORA, "train.vision=train"]], ids=["text", "adapters"])
@pytest.mark.parametrize("family", tiny_vision.SHAPES)
def test_images_with_tensor_parallelism(ranks, model_of, family, trained):
    config = configure(model_of(family), None, {}, "torch tensor=2 micro_batch_tokens=60", *trained)
    assert_same_updates(ranks, config, batch_of(model_of(family)))


def test_adapters_go_on_from_a_checkpoint_of_another_layout(ranks, model_of, tmp_path):
    model = model_of("qwen3_5")
    batch, learner = batch_of(model), build(ranks, configure(model, None, {}, "torch tensor=2", LORA))
    learner.update(batch, logprob, 1)
    learner.stage()
    learner.write(tmp_path, 100, 100)
    learner.stop_writing()
    norm, expected = learner.update(batch, logprob, 2).grad_norm, served(ranks)
    learner = build(ranks, configure(model, None, {}, "torch", LORA))
    assert learner.load(tmp_path) is None
    assert learner.update(batch, logprob, 2).grad_norm == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(served(ranks), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "tensor=2 lora.targets=[all-linear,experts]"),
        ("gpt_oss", "context=2 lora.targets=experts activation_checkpointing=true"),
        ("qwen3_moe", "quantize=4 lora.targets=[all-linear,experts] offload=true"),
        ("qwen3", "quantize=8 context=2 shards=2 activation_checkpointing=true"),
    ],
)
def test_adapters_on_experts_and_a_quantised_base(ranks, model_of, family, layout):
    assert_same_step(ranks, configure(model_of(family), None, "entropy", f"torch {layout}", LORA))


def test_a_quantised_base_keeps_its_bytes_under_mixed_precision(ranks, model_of):
    config = configure(model_of("qwen3"), None, {}, "torch quantize=4", LORA, "precision=bf16")
    alone, learner = TrainerRank(trainer_spec(config, 20)), build(ranks, config)
    torch.testing.assert_close(served(ranks), dict(alone.stream()), atol=0, rtol=0)
    expected, found = (it.update(BATCH, logprob, 1).grad_norm for it in (alone, learner))
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", "tensor=2 expert=2"), ("gpt_oss", "shards=2")])
def test_a_checkpoint_that_ships_quantised(ranks, family, layout, tmp_path):
    quantised, plain = shipped(tmp_path, family)
    build(ranks, configure(quantised, None, {}, f"torch {layout}")).export(tmp_path)
    for found in (served(ranks), weights(tmp_path)):
        torch.testing.assert_close(found, weights(plain), atol=0, rtol=0)


def test_engines_apart_sample_from_the_quantised_policy(cluster, config, tmp_path):
    options = [f"model={shipped(tmp_path, 'qwen3_moe')[0]}", EXPERTS, "train.quantize=4", "optimizer.lr=1e-2"]
    lines = again(config, "run", *options, "train.devices=2").metrics
    assert all(line["logprob_gap"] < 1e-5 and line["grad_norm"] > 0 for line in lines)
