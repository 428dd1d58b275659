"""Whole runs on Ray, against the same config in one process."""

import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.launch.test_train import again, rows, weights

TWO = ["train.devices=2", "rollout.devices=2"]


def assert_same_run(ours, theirs):
    for log in ("samples", "eval_samples"):
        assert [s["completion_ids"] for s in rows(ours, log)] == [s["completion_ids"] for s in rows(theirs, log)]
    assert [m["grad_norm"] for m in ours.metrics] == pytest.approx([m["grad_norm"] for m in theirs.metrics], rel=1e-4)
    assert all(line["logprob_gap"] < 1e-4 for line in ours.metrics)
    torch.testing.assert_close(weights(ours.model_dir), weights(theirs.model_dir), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", [*TWO, "rollout.sleep_level=2"]),
        ("qwen3_moe", ["train.devices=2"]),
        pytest.param("qwen3_5_text", [*TWO, "sync.transport=disk"], marks=pytest.mark.slow),
        pytest.param("gpt_oss", ["train.devices=3", "rollout.devices=2"], marks=pytest.mark.slow),
        pytest.param("gpt2", ["runtime=ray"], marks=pytest.mark.slow),
    ],
    ids=["colocated", "apart", "disk", "odd", "one"],
)
def test_the_layout_changes_neither_samples_nor_gradients(cluster, config, model_of, family, layout):
    options = [f"model={model_of(family)}", f"data.eval={config['data']['train']}", "sampling.temperature=0.7"]
    options += ["algorithm.kl=0.05", "batch.updates=2", "sync.bucket_mb=0.02", "ray.device=cpu", "optimizer.eps=1e-5"]
    result = again(config, "ray", *options, *layout)
    assert_same_run(result, again(config, "embedded", *options))
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_it_learns_in_bf16(cluster, config, device):
    devices = min(2, torch.cuda.device_count()) if device == "gpu" else 2
    layout = [f"train.devices={devices}", f"rollout.devices={devices}", "runtime=ray", f"ray.device={device}"]
    result = treadle.train(config, [*layout, "precision=bf16", "steps=25", "optimizer.lr=1e-2"])
    assert result.metrics[0]["reward"] < 0.7 and result.metrics[-1]["reward"] > 0.9
    assert all(line["logprob_gap"] < 0.1 for line in result.metrics)
    assert json.loads((result.output_dir / "run.json").read_text())["precision"] == "bf16"


def test_without_ray_one_device_works_and_two_say_what_to_install(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert len(again(config, "one").metrics) == 3
    with pytest.raises(treadle.InputError, match="`ray` extra"):
        again(config, "two", *TWO)
