"""Whole runs with a teacher."""

from pathlib import Path

import pytest
import torch

import treadle
from tests import tiny
from tests.launch.test_train import again, rows, weights
from treadle.launch import roles
from treadle.trainer.torch import sharding

GKD = "algorithm.name=gkd"


@pytest.fixture
def config(base_config, model_of):
    data = [{"question": f"Why {n}?", "response": f"As {n * n}."} for n in range(6)]
    file = tiny.write_rows(Path(base_config["data"]["train"]), data)
    return base_config | {"teacher": {"model": model_of("qwen3")}, "rewards": [], "data": {"train": file, "eval": file}}


@pytest.mark.parametrize(
    "options", [[GKD], [GKD, "teacher.top_k=100", "precision=bf16"], ["batch.samples=1", "batch.prompts=24"]]
)
def test_held_out_divergence_falls_with_no_reward(config, options):
    result = again(config, "run", "steps=20", "optimizer.lr=1e-2", "eval.temperature=1", *options)
    before, after = (line["divergence"] for line in result.evals)
    assert after < 0.8 * before and result.evals[0]["reward"] is None
    assert treadle.evaluate(config, ["eval.temperature=1", *options])[0]["divergence"] == pytest.approx(
        before, rel=1e-5
    )


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("options", [[GKD], [GKD, "teacher.top_k=8"], []])
def test_a_teacher_that_is_the_student_teaches_nothing(config, options, temperature):
    same = [f"teacher.model={config['model']}", f"sampling.temperature={temperature}", "steps=1"]
    (line,) = again(config, "run", *same, *options).metrics
    assert abs(line["loss"]) < 1e-6 and line["grad_norm"] < 1e-4


def test_with_lora_the_base_teaches_from_a_privileged_prompt_and_nothing_more_is_loaded(config, monkeypatch):
    data = [{"question": "Why?", "teacher_prompt": "Hint: zebras. Why?"}]
    tiny.write_rows(Path(config["data"]["train"]), data)
    options = [GKD, f"teacher.model={config['model']}", "steps=1"]
    copy = again(config, "copy", *options)
    loads, load = [], sharding.load_policy
    monkeypatch.setattr(sharding, "load_policy", lambda *given: loads.append(given) or load(*given))
    own = again(config, "own", *options, "train.lora={}")
    assert len(loads) == 1 and own.metrics[0]["loss"] == pytest.approx(copy.metrics[0]["loss"], rel=1e-4)
    assert own.metrics[0]["loss"] > 0.01 and "zebras" not in rows(own, "samples")[0]["prompt"]


def test_off_policy_starts_no_engine_and_trains_on_the_responses(config, monkeypatch):
    monkeypatch.setattr(roles, "builtin_engine", None)
    result = again(config, "run", GKD, "algorithm.on_policy=0", "algorithm.sft_weight=1")
    samples = rows(result, "samples")
    assert len(samples) == 9 and all(s["completion"].startswith("As ") for s in samples)
    assert all(s["completion_ids"].index(tiny.EOS) == len(s["completion_ids"]) - 1 for s in samples)
    assert all(line["logprob_gap"] is None and line["loss"] > line["divergence"] + 1 for line in result.metrics)
    assert all(line["divergence"] > 0 for line in result.evals)


@pytest.mark.slow
def test_a_share_of_the_steps_is_on_policy_also_across_a_resume(config):
    options = [GKD, "algorithm.on_policy=0.4", "checkpoint.keep=1", "checkpoint.best=true", "rewards=[repetition]"]
    whole = again(config, "whole", *options, "steps=10")
    assert [line["logprob_gap"] is not None for line in whole.metrics] == [True, False, True, False, False] * 2
    again(config, "parts", *options, "steps=4")
    resumed = again(config, "parts", *options, "steps=10")
    torch.testing.assert_close(weights(resumed.model_dir), weights(whole.model_dir), atol=0, rtol=0)


def test_another_token_map_is_refused_before_any_weights_load(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "load_policy", None)
    path = Path(other := tiny.save_model(tmp_path / "other", "llama")) / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"swap":').replace('"b":', '"a":').replace('"swap":', '"b":'))
    with pytest.raises(treadle.InputError, match=r"another token map.*is 'b', and the policy's is 'a'"):
        again(config, "run", f"teacher.model={other}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([GKD, "teacher=null", "rewards=[f1]"], "gkd, which needs a `teacher`"),
        (["teacher=null"], "rewards is missing"),
        (["teacher.model=./nowhere"], "teacher.model: there is no folder"),
        ([GKD, "teacher.devices=1"], "gkd would need the whole vocabulary"),
        ([GKD, "algorithm.on_policy=0.5", "data.columns.response=nope"], r"train.jsonl:1: data.columns.response"),
        ([GKD, "algorithm.sft_weight=1"], "with algorithm.on_policy 1 none is used"),
        ([GKD, "algorithm.kl=0.1"], "kl has no effect on gkd"),
        ([GKD, "algorithm.renormalize=true"], "needs a teacher.top_k"),
        (["algorithm.on_policy=0"], "on_policy has no effect on grpo"),
        (["algorithm.dynamic_sampling=true"], "this run has none"),
        (["algorithm.loss=cispo", "algorithm.clip_high=5"], "clip_high has no effect unless algorithm.loss is clip"),
        (["algorithm.correction_cap=3"], "unless algorithm.correction is truncate or mask"),
        (["algorithm.router_replay=r3"], "is dense"),
        (["algorithm.name=gdk"], "Did you mean `gkd`"),
        (["colocate=[[train, rollout, teacher]]"], "unless teacher.devices is set"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(config, options, message, monkeypatch):
    monkeypatch.setattr(sharding, "load_policy", None)
    with pytest.raises(treadle.InputError, match=message):
        again(config, "run", *options)


def test_a_bare_gold_answer_is_no_response(config):
    data = [{"question": "a", "answer": "Since 2 + 3 = 5.\n#### 5"}, {"question": "b", "answer": 5}]
    tiny.write_rows(Path(config["data"]["train"]), data)
    with pytest.raises(treadle.InputError, match=r"train.jsonl:2: .*this row has none"):
        again(config, "run", GKD, "algorithm.on_policy=0")


def test_episodes_of_several_turns_need_no_reward(config, model_of):
    class Doubts:
        def reset(self, row):
            return None

        def step(self, reply):
            return "Sure?", None, False

    config |= {"rewards": [], "environment": Doubts, "episode": {"turns": 2, "workers": 1}, "algorithm": "gkd"}
    lines = treadle.train(config | {"teacher": model_of("qwen3"), "batch": {"prompts": 2, "samples": 1}}).metrics
    assert [(line["turns"], line["reward"], line["grad_norm"] > 0) for line in lines] == [(2, None, True)] * 3
