"""Adapters and vision-language models under the torch back end's layouts, on four gloo ranks, against one process."""

import numpy as np
import pytest
import torch

from tests import tiny_vision
from tests.model.test_vision import batch_of
from tests.trainer.test_parallel import MORE, assert_same_step, build, configure, ranks, served  # noqa: F401
from tests.trainer.test_sharded import logprob
from treadle.launch.roles import trainer_spec
from treadle.trainer.torch.rank import TrainerRank

# ruff: noqa: F811
pytestmark = MORE
LORA = "train.lora={rank: 4, alpha: 6}"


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
def test_adapters_with_tensor_parallelism_distil_as_one_process_does(ranks, model_of, family, teacher, layout):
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
