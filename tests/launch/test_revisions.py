"""Models from the hub, whose cache the tests lay out themselves."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import treadle
from tests import tiny
from tests.launch.test_train import again, weights
from treadle.config import load_config
from treadle.launch.export import export

OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def refs(config, tmp_path, monkeypatch):
    """`org/tiny` has the config's model at the tag v1 and on main, and another at the tag v2."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--org--tiny"
    shutil.copytree(config["model"], repository / "snapshots" / OLD)
    tiny.save_model(repository / "snapshots" / NEW, "llama", seed=1)
    (repository / "refs").mkdir()
    for name, commit in {"main": OLD, "v1": OLD, "v2": NEW}.items():
        (repository / "refs" / name).write_text(commit)
    return repository / "refs"


@pytest.mark.parametrize(
    ("asked", "moved"), [([], "main"), pytest.param(["revision=v1"], "v1", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_run_resumes_and_exports_with_the_commit_that_it_got(config, refs, tmp_path, asked, moved):
    options = ["checkpoint.keep=1", "train.lora={}"]
    expected = weights(again(config, "folder", *options).model_dir)
    options += ["model=org/tiny", *asked]
    again(config, "hub", *options, "steps=1")
    (refs / moved).write_text(NEW)
    result = again(config, "hub", *options)
    export(result.output_dir, None, tmp_path / "exported")
    for folder in (result.model_dir, tmp_path / "exported"):
        torch.testing.assert_close(weights(folder), expected, atol=0, rtol=0)
    assert list(json.loads(Path(result.output_dir, "run.json").read_text())["revisions"].values()) == [OLD]
    assert load_config(result.output_dir / "config.yaml").revision == (moved if asked else None)
    assert json.loads(Path(result.output_dir, "adapter/adapter_config.json").read_text())["revision"] == OLD
    with pytest.raises(treadle.InputError, match=r'revision was .* and is "v2"'):
        again(config, "hub", *options, "revision=v2")


def test_a_teacher_has_its_own(config, refs):
    config |= {"model": "org/tiny", "steps": 1, "rewards": []}
    losses = [
        again(config, it, f"teacher={{model: org/tiny, revision: {it}}}").metrics[0]["loss"] for it in ("v1", "v2")
    ]
    assert losses[0] < 1e-6 < 1e-2 < losses[1]


def test_one_that_cannot_be_had_is_refused(config, refs):
    with pytest.raises(treadle.InputError, match="is a folder"):
        again(config, "a", "revision=v1")
    with pytest.raises(treadle.InputError, match="`org/tiny@v3` is not"):
        again(config, "b", "model=org/tiny", "revision=v3")
