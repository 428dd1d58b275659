"""Whole runs with images."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoImageProcessor

import treadle
from tests import tiny, tiny_vision
from tests.algorithms.test_offline import classifier
from tests.launch.test_hub_layouts import loaded, tensors
from tests.launch.test_on_ray import TWO, assert_same_run
from tests.launch.test_train import again
from tests.test_release import FIXTURES
from tests.tiny_vision import picture
from treadle.launch.export import export
from treadle.runs.report import read_run


@pytest.fixture
def config(base_config, model_of, tmp_path):
    """The prompts differ only in their pictures, and one has none."""
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    rows = [{"question": "Why?", "images": images} for images in (["0.png"], ["1.png"], [])]
    data = {"train": tiny.write_rows(tmp_path / "train.jsonl", rows)}
    optimizer = {"lr": 1e-3, "eps": 1e-4}
    return base_config | {"model": model_of("qwen3_vl"), "steps": 2, "data": data, "optimizer": optimizer}


def changed(folder, base):
    before, after = tensors(base), tensors(folder)
    assert after.keys() == before.keys() and type(loaded(folder)) is type(loaded(base))
    return {name for name in before if not before[name].equal(after[name])}


@pytest.mark.parametrize(
    "family", ["idefics3", *(pytest.param(it, marks=pytest.mark.slow) for it in tiny_vision.FAMILIES[1:])]
)
def test_a_run_resumes_and_exports_its_original_class(config, model_of, family):
    config |= {"model": model_of(family), "checkpoint": {}}
    whole = again(config, "whole", "train.vision=train")
    again(config, "parts", "train.vision=train", "steps=1")
    resumed = again(config, "parts", "train.vision=train")
    torch.testing.assert_close(tensors(resumed.model_dir), tensors(whole.model_dir), atol=0, rtol=0)
    assert any("vis" in name for name in changed(whole.model_dir, config["model"]))
    assert all(line["logprob_gap"] < 1e-4 for line in whole.metrics)


def test_the_tower_is_frozen_and_the_run_keeps_its_settings_and_thumbnails(config):
    result = again(config, "run", "data.image.max_pixels=32", "optimizer.weight_decay=0.1", "log.samples=all")
    assert all("language_model" in name or "lm_head" in name for name in changed(result.model_dir, config["model"]))
    assert AutoImageProcessor.from_pretrained(result.model_dir).size.longest_edge == 32
    report = read_run(result.output_dir)
    assert len(report["thumbnails"]) == 2
    assert {name for it in report["episodes"] for name in it.get("images", ())} == report["thumbnails"].keys()
    lines = tiny.read_rows(result.output_dir / "samples.jsonl")
    assert all(max(line["prompt_ids"]) < tiny.VOCABULARY for line in lines)


def test_a_teacher_sees_them_and_adapters_can_reach_the_tower(config, tmp_path):
    options = ["rewards=[]", "steps=1", "train.lora={}", "train.vision=train"]
    assert again(config, "same", *options, f"teacher={config['model']}").metrics[0]["loss"] < 1e-6
    teacher = tiny_vision.save_model(tmp_path / "teacher", "qwen3_vl", seed=1)
    result = again(config, "other", *options, f"teacher={teacher}")
    assert any("visual" in name for name in changed(result.model_dir, config["model"]))


def test_a_model_that_reads_none_is_refused_at_the_start(config, model_of, tmp_path):
    with pytest.raises(treadle.InputError, match=r"train.jsonl:1: this prompt has an image, but the model reads none"):
        again(config, "a", f"model={model_of('llama')}")
    blind = tiny.save_model(tmp_path / "blind", "qwen3")
    shutil.copy(Path(config["model"], "tokenizer.json"), blind)
    with pytest.raises(treadle.InputError, match=r"teacher.model: .* does not read images as"):
        again(config, "b", f"teacher={blind}")


@pytest.mark.slow
def test_an_environment_shows_pictures_and_each_turn_extends_the_last(config):
    class Gallery:
        def reset(self, row):
            self.seen = 0

        def step(self, action):
            self.seen += 1
            return ["Next:", picture(self.seen)], len(action), self.seen == 2

    config |= {"environment": Gallery, "rewards": [], "steps": 1, "batch": {"prompts": 3, "samples": 2}}
    result = again(config, "run", "episode.workers=1")
    assert result.metrics[0]["logprob_gap"] < 1e-4 and result.metrics[0]["grad_norm"] > 0
    for line in tiny.read_rows(result.output_dir / "samples.jsonl"):
        first, second = line["turns"]
        start = first["prompt_ids"] + first["completion_ids"]
        assert second["prompt_ids"][: len(start)] == start and "Next:<|vision_start|>" in second["prompt"]
        assert line["images"]


@pytest.mark.parallel
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_two_ranks_and_an_engine_apart_train_as_one_process_does(config, model_of, family, cluster):
    config |= {"model": model_of(family), "train": {"vision": "train"}}
    assert_same_run(again(config, "two", *TWO), again(config, "one"))


@pytest.mark.parametrize(("run", "options"), [("run", []), ("lora", ["train.lora.rank=2"])])
def test_a_run_of_the_text_model_alone_from_version_0_1_resumes(run, options, tmp_path, monkeypatch):
    for name in ("format-1", "qwen3.5-0.1"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "qwen3.5-0.1")
    export(Path(run), None, Path("exported"))
    options = [*options, "steps=2", "checkpoint.every=1"]
    resumed, unbroken = (treadle.train("config.yaml", [*options, f"output_dir={it}"]) for it in (run, "new"))
    torch.testing.assert_close(tensors(resumed.model_dir), tensors(unbroken.model_dir), atol=2e-3, rtol=0)
    export(Path("new"), 1, Path("expected"))
    old, new = tensors("exported"), tensors("expected")
    torch.testing.assert_close(old, {name: new[name] for name in old}, atol=2e-3, rtol=0)
    assert changed(resumed.model_dir, "base")


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_chats_and_pairs(config, tmp_path, algorithm):
    rows = [{"prompt": "Why?", "images": [f"{n}.png"], "chosen": "ab"[n], "rejected": "ba"[n]} for n in range(2)]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    config |= {"data": {"train": data, "eval": data}, "batch": {"prompts": 2}, "rewards": [], "algorithm": algorithm}
    before, after = again(config, "run", "steps=6", "optimizer.lr=5e-3").evals
    assert after["loss"] < before["loss"] - 0.05  # For dpo, only the pictures can tell the two rows apart.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_reward_model_that_sees(config, model_of, tmp_path, family):
    rows = [{"prompt": "Why?", "images": [f"{n}.png"], "chosen": "ab"[n], "rejected": "ba"[n]} for n in range(2)]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    config |= {"data": {"train": data, "eval": data}, "batch": {"prompts": 2}, "rewards": [], "model": model_of(family)}
    result = again(config, "run", "algorithm=reward_model", "steps=8", "optimizer.lr=5e-3")
    assert result.evals[1]["loss"] < result.evals[0]["loss"]
    assert classifier(result.model_dir).score.weight.equal(tensors(result.model_dir)["score.weight"])


def test_both_outputs_of_an_evaluation_name_them(config, tmp_path):
    config["data"] = {"eval": config["data"]["train"]}
    treadle.evaluate(config, to=tmp_path / "all.jsonl")
    for file in (tmp_path / "all.jsonl", tmp_path / "run/evaluations/1/eval_samples.jsonl"):
        assert [len(line.get("images", ())) for line in tiny.read_rows(file)] == [1, 1, 0]
