"""Whole runs on Ray, against the same config in one process."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests import tiny
from tests.algorithms.test_registry import EXAMPLE
from tests.launch.test_train import again, rows, weights
from treadle.config import load_config
from treadle.launch import roles
from treadle.launch.export import export
from treadle.launch.plan.sizes import this_machine

TWO = ["train.devices=2", "rollout.devices=2"]


def assert_same_run(ours, theirs, evals=True):
    for log in ("samples", "eval_samples") if evals and theirs.evals else ("samples",):
        assert [s["completion_ids"] for s in rows(ours, log)] == [s["completion_ids"] for s in rows(theirs, log)]
    for key in ("grad_norm", "loss"):
        assert [m[key] for m in ours.metrics] == pytest.approx([m[key] for m in theirs.metrics], rel=1e-4, abs=1e-6)
    for line, other in zip(ours.metrics, theirs.metrics, strict=True):
        assert line["logprob_gap"] is other["logprob_gap"] is None or line["logprob_gap"] < 1e-4
    torch.testing.assert_close(weights(ours.model_dir), weights(theirs.model_dir), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", [*TWO, "rollout.sleep_level=2"]),
        pytest.param("qwen3_moe", ["train.devices=2"], marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", [*TWO, "sync.transport=disk"], marks=pytest.mark.slow),
        pytest.param("gpt_oss", ["train.devices=3", "rollout.devices=2"], marks=pytest.mark.slow),
        pytest.param("gpt2", ["runtime=ray"], marks=pytest.mark.slow),
        pytest.param("qwen3", [*TWO, "rollout.sleep_level=0"], marks=pytest.mark.slow),
        pytest.param("qwen3", [*TWO, "train.offload=false"], marks=pytest.mark.slow),
    ],
    ids=["colocated", "apart", "disk", "odd", "one", "awake", "resident"],
)
def test_the_layout_changes_neither_samples_nor_gradients(cluster, config, model_of, family, layout):
    options = [f"model={model_of(family)}", f"data.eval={config['data']['train']}", "sampling.temperature=0.7"]
    options += ["algorithm.kl=0.05", "batch.updates=2", "sync.bucket_mb=0.02", "ray.device=cpu", "optimizer.eps=1e-5"]
    result = again(config, "ray", *options, *layout)
    assert_same_run(result, again(config, "embedded", *options))
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings


@pytest.mark.slow
@pytest.mark.parametrize("trained", [[], ["train.lora.targets=[all-linear, experts]"]], ids=["changes", "adapters"])
def test_delta_syncs_to_a_split_engine_change_neither(cluster, config, model_of, trained, caplog):
    options = [f"model={model_of('qwen3_moe')}", "sync.bucket_mb=0.02", "optimizer.eps=1e-5", *trained]
    result = again(config, "ray", *options, *TWO, "ray.device=cpu", "rollout.tensor=2", "sync.delta=true")
    assert "sent again" not in caplog.text
    assert_same_run(result, again(config, "embedded", *options))


@pytest.mark.slow
def test_the_plan_asks_the_workers_of_a_gpu_pool_what_they_have(cluster, config):
    pool = cluster.reserve(2)
    pool.gpu = True  # Its workers still have only a CPU to tell of.
    assert roles._machine(load_config(config), {"train": pool, "rollout": pool}) == this_machine("auto", 2)


@pytest.mark.slow
def test_tritons_kernels_on_sharded_roles(cluster, config, model_of, monkeypatch):
    pytest.importorskip("triton")
    options = [f"model={model_of('qwen3')}", "steps=2", "batch={prompts: 1, samples: 3}", "sampling.max_tokens=3"]
    plain = again(config, "plain", *options, "optimizer.eps=1e-5")
    monkeypatch.setenv("TREADLE_KERNELS", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    layout = [*TWO, "rollout.tensor=2", "rollout.sleep_level=2", "ray.device=cpu", "optimizer.eps=1e-5"]
    assert_same_run(again(config, "triton", *options, *layout), plain)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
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


@pytest.mark.parametrize(
    "layout",
    [
        ["teacher.devices=2", "algorithm.on_policy=0"],
        [*TWO, "teacher.devices=2", "colocate=[[train, rollout, teacher]]"],
        [*TWO],
    ],
    ids=["replicas", "colocated", "inside"],
)
@pytest.mark.slow
def test_where_the_teacher_is_changes_nothing(cluster, config, model_of, layout):
    tiny.write_rows(Path(config["data"]["train"]), [{"question": f"Why {n}?", "output": "So" * n} for n in (1, 2, 3)])
    options = ["algorithm.name=gkd", f"teacher.model={model_of('qwen3')}", "teacher.top_k=8", "ray.device=cpu"]
    options += [f"data.eval={config['data']['train']}", "optimizer.eps=1e-5", *(o for o in layout if "algorithm" in o)]
    theirs, ours = again(config, "embedded", *options), again(config, "ray", *options, *layout)
    assert_same_run(ours, theirs)
    assert [e["divergence"] for e in ours.evals] == pytest.approx([e["divergence"] for e in theirs.evals], rel=1e-4)


@pytest.mark.slow
def test_the_base_as_teacher_gives_the_loss_of_a_frozen_copy_and_of_a_replica(cluster, config):
    tiny.write_rows(Path(config["data"]["train"]), [{"question": "Why?", "teacher_prompt": "Hint: zebras. Why?"}])
    options = ["algorithm.name=gkd", "teacher.top_k=8", "train.lora={}", "ray.device=cpu", "optimizer.eps=1e-5"]
    copy = shutil.copytree(config["model"], f"{config['output_dir']}-base")
    own = again(config, "own", *options, f"teacher.model={config['model']}")
    assert_same_run(again(config, "copy", *options, f"teacher.model={copy}"), own)
    assert_same_run(again(config, "replica", *options, f"teacher.model={copy}", "teacher.devices=1"), own)


@pytest.mark.slow
def test_a_users_algorithm_lora_and_replay_on_two_ranks(cluster, config, model_of, tmp_path):
    options = [f"model={model_of('qwen3_moe')}", f"algorithm.name={EXAMPLE}:BestOfN", "algorithm.router_replay=r3"]
    options += ["train.lora={}", "algorithm.kl=0.1", "optimizer.lr=1e-2", "optimizer.eps=1e-5", "checkpoint.keep=1"]
    result = again(config, "ray", *options, *TWO, "ray.device=cpu")
    assert_same_run(result, again(config, "embedded", *options))
    export(result.output_dir, None, tmp_path / "merged")
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(result.model_dir))


@pytest.mark.slow
def test_evaluation_uses_the_engines_replicas_or_says_why_not(cluster, resumable, monkeypatch, caplog):
    expected, started = treadle.evaluate(resumable), []
    start = roles.start_workers
    monkeypatch.setattr(roles, "start_workers", lambda *given: (started.append(given[1]), start(*given))[1])
    assert treadle.evaluate(resumable, ["runtime=ray", "train.devices=8", "ray.device=cpu"]) == expected
    assert started == ["rollout"] and "one process" not in caplog.text
    for layout, reason in [
        (["rollout.engine=vllm"], "does not have"),
        (["rollout.engine=sglang", "rollout.urls=http://127.0.0.1:1"], "other weights"),
        (["rollout.devices=4096"], "no GPU"),
        (["runtime=ray", "ray.device=gpu"], "too small"),
    ]:
        caplog.clear()
        assert treadle.evaluate(resumable, layout) == expected
        assert "in one process" in caplog.text and reason in caplog.text
    assert started == ["rollout"] and not Path(resumable["output_dir"]).exists()
