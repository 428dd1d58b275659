"""`--from` and `--restart`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from tests import tiny
from tests.launch.test_changes import changes
from tests.launch.test_resume import after_steps, assert_identical, contents
from tests.launch.test_train import weights
from tests.test_release import FIXTURES, command, project
from treadle.launch.export import export


@pytest.fixture
def config(resumable):
    return resumable | {"steps": 2, "checkpoint": {"every": 1}}


@pytest.fixture
def branch(config, tmp_path):
    return config | {"output_dir": str(tmp_path / "branch")}


def in_a_file(config, path):
    (path.parent / "length.py").write_text(
        "from how import measure\ndef reward(completion): return measure(completion)"
    )
    (path.parent / "how.py").write_text("measure = len")
    path.write_text(yaml.safe_dump(config | {"rewards": f"{path.parent}/length.py:reward"}))
    return str(path)


@pytest.mark.parametrize(
    "options",
    [
        ["algorithm.kl=0.1", "optimizer.schedule=cosine"],
        pytest.param(["train.lora={}"], marks=pytest.mark.slow),
        pytest.param(["algorithm=ppo"], marks=pytest.mark.slow),
    ],
)
def test_a_branch_equals_its_parent_leaves_it_alone_and_outlives_it(config, branch, options, tmp_path):
    parent = treadle.train(config, options)
    before, start = contents(parent.output_dir), f"{parent.output_dir}@1"
    treadle.Run(branch, options, start_from=start).start().close()
    assert contents(parent.output_dir) == before
    moved = parent.output_dir.rename(tmp_path / "moved")
    result = treadle.train(branch, options, start_from=start)
    assert_identical(result, treadle.Result(moved, moved / "model", parent.metrics, parent.evals))
    assert json.loads((result.output_dir / "run.json").read_text())["parent"] == {"run": start[:-2], "step": 1}
    assert treadle.train(branch, options, start_from=start) == result and not changes(branch)


@pytest.mark.slow
def test_changes_are_recorded_and_those_that_cannot_work_are_refused(config, branch, model_of, monkeypatch):
    run = treadle.train(config, ["steps=1"]).output_dir
    for override, problem in {
        "train.lora={}": "train.lora was not set and is set",
        f"model={model_of('qwen3')}": "model_type was llama and is qwen3",
        "optimizer.name=muon": "optimizer.name was adamw and is muon",
    }.items():
        with pytest.raises(treadle.InputError, match=problem):
            treadle.train(branch, [override], start_from=run)
    for start, problem in {f"{run}@7": "no checkpoint of step 7. It has: 1", config["model"]: "not a run's"}.items():
        with pytest.raises(treadle.InputError, match=problem):
            treadle.train(branch, start_from=start)
    with pytest.raises(treadle.InputError, match="Choose another output_dir for the new branch"):
        treadle.train(config, start_from=run)
    assert not Path(branch["output_dir"]).exists()

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # Before it has a checkpoint of its own.
        after_steps(patch, lambda step: 1 / 0)
        treadle.train(branch, ["optimizer.lr=0"], start_from=run)
    with pytest.raises(treadle.InputError, match=r"optimizer\.lr was 0\.0 and is 0\.5"):
        treadle.train(branch, ["optimizer.lr=0.5"], start_from=run)
    result = treadle.train(branch, ["optimizer.lr=0", "checkpoint.keep=0"], start_from=run / "checkpoints/step-000001")
    assert changes(branch) == [(1, "changed_setting", "From step 2 on: optimizer.lr was 0.01 and is 0.0.")]
    torch.testing.assert_close(weights(result.model_dir), weights(run / "model"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_corrupt_checkpoint_is_passed_over_or_named(config, branch):
    parent = treadle.train(config)
    file = parent.output_dir / "checkpoints/step-000002/rank-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(treadle.InputError, match=f"{file.parent} is corrupt"):
        treadle.train(branch, start_from=file.parent)
    assert_identical(treadle.train(branch, start_from=parent.output_dir), parent)


@pytest.mark.slow
def test_the_state_of_a_loop_goes_on_from_a_checkpoint_that_stands_alone(config, branch, tmp_path):
    with treadle.Run(config, ["steps=1"]) as run:
        for step in run.steps():
            step.learn(step.sample())
            step.state["level"] = 3
    alone = shutil.copytree(Path(config["output_dir"], "checkpoints/step-000001"), tmp_path / "alone")
    with treadle.Run(branch, start_from=alone) as run:
        assert [(step.number, step.state["level"]) for step in run.steps()] == [(2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(("fixture", "run"), [("release-0.1", "run"), ("qwen3.5-0.1", "run"), ("qwen3.5-0.1", "lora")])
def test_a_run_of_the_first_release_can_be_a_parent(fixture, run, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1")
    monkeypatch.chdir((project if fixture == "release-0.1" else shutil.copytree)(FIXTURES / fixture, tmp_path / "it"))
    command("train", f"{run}/config.yaml", "output_dir=branch", "steps=5", "--from", run)
    command("train", f"{run}/config.yaml", "steps=5")
    torch.testing.assert_close(weights("branch/model"), weights(f"{run}/model"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_restart_sets_all_aside_but_what_the_config_reads(config, tmp_path):
    config |= {"steps": 1, "checkpoint": {"keep": 0}}
    run = treadle.train(config).output_dir
    (run / "notes.txt").write_text("Mine.")
    data = tiny.write_rows(run / "hard.jsonl", [{"question": "How?"}])
    file = in_a_file(config | {"data": {"train": f"{data}#2"}, "model": str(run / "model")}, run / "next.yaml")
    before, trained = contents(run), weights(run / "model")
    for override, problem in {
        "data.train=absent.jsonl": "no such file",
        f"data.train={run}/samples.jsonl": "samples.jsonl, which the new run would write",
    }.items():
        with pytest.raises(treadle.InputError, match=problem):
            treadle.train(file, [override], restart=True)
    with treadle.Run(config), pytest.raises(treadle.InputError, match="still going"):
        treadle.train(config, restart=True)
    assert contents(run).items() >= before.items() and not list(tmp_path.glob("run.old*"))

    command("train", file, "--restart", "optimizer.lr=0")
    stayed = {"hard.jsonl", "next.yaml", "length.py", "how.py"}
    for path, content in before.items():
        now = path if path.name in stayed else tmp_path / "run.old-1" / path.relative_to(run)
        assert now.read_bytes() == content
    torch.testing.assert_close(weights(run / "model"), trained, atol=0, rtol=0)
    assert not (run / "notes.txt").exists() and not (run / "events.jsonl").exists()
    assert len(treadle.train(file, ["optimizer.lr=0"]).metrics) == 1


@pytest.mark.slow
def test_a_run_can_go_back_to_its_own_checkpoint(config, tmp_path):
    config |= {"model": tiny.stock(config["model"]), "train": {"lora": {}}}
    first = treadle.train(config)
    second = treadle.train(config, start_from=f"{first.output_dir}@1", restart=True)
    aside = tmp_path / "run.old-1"
    assert_identical(second, treadle.Result(aside, aside / "model", first.metrics, first.evals))
    shutil.rmtree(second.output_dir)
    export(aside, None, tmp_path / "exported")  # Its base has moved with it.
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(aside / "model"), atol=0, rtol=0)
