"""What a run says, and keeps, of the code and the settings that change under it."""

import json
import sys
from pathlib import Path

import pytest

import treadle
from tests import tiny
from tests.launch.test_resume import after_steps, contents
from treadle.runs.logs import Logs


@pytest.fixture
def config(resumable):
    return resumable


def changes(config):
    events = Logs(Path(config["output_dir"])).read("events")
    return [(it["step"], it["event"], it["message"]) for it in events if it["event"].startswith("changed")]


@pytest.mark.slow
def test_an_edited_lambda_is_noted_and_each_version_is_kept(config, capsys):
    first = {"rewards": [lambda completion: len(completion)]}
    second = {"rewards": [lambda completion: -len(completion)]}
    result = treadle.train(config | first, ["steps=1"])
    treadle.train(config | first, ["steps=1"])
    assert "has changed" not in capsys.readouterr().err

    before = contents(result.output_dir)
    assert treadle.train(config | second, ["steps=1"]) == result and contents(result.output_dir) == before
    assert "rewards.0 has changed, in <lambda>. The finished run is from before that." in capsys.readouterr().err

    for steps in (2, 3):
        treadle.train(config | second, [f"steps={steps}"])
    assert capsys.readouterr().err.count("rewards.0 has changed, in <lambda>. Steps up to 1 used the old code") == 1
    assert [change[:2] for change in changes(config)] == [(1, "changed_code")]
    versions = tiny.read_rows(result.output_dir / "sources.jsonl")
    assert [(line["step"], "-len(" in json.dumps(line)) for line in versions] == [(0, False), (1, True)]


def test_a_reward_that_crashed_is_mended_and_the_same_command_goes_on(config, tmp_path):
    (file := tmp_path / "mine.py").write_text("def reward(completion): return 1 / 0")
    config |= {"rewards": [f"{file}:reward"], "checkpoint": {"keep": 0}}
    with pytest.raises(treadle.RunError, match="ZeroDivisionError"):
        treadle.train(config)
    file.write_text("def reward(completion): return len(completion)")
    assert treadle.train(config, ["steps=1"]).evals[0]["reward"] is not None
    assert changes(config) == [(0, "changed_code", "The code of rewards.0 has changed, in mine.py.")]


@pytest.mark.slow
def test_an_algorithm_and_an_environment_are_watched_too(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (file := tmp_path / "mine.py").write_text("import treadle\nclass Mine(treadle.Algorithm): pass\n")
    (game := tmp_path / "game.py").write_text(
        "class Game:\n    def reset(self, row): return 'Go.'\n    def step(self, reply): return '', 1, True\n"
    )
    config |= {"algorithm": f"{file}:Mine", "environment": f"{game}:Game", "steps": 1, "checkpoint": {"keep": 0}}
    treadle.train(config)
    (line,) = tiny.read_rows(Path(config["output_dir"], "sources.jsonl"))
    assert {key: list(code["source"]) for key, code in line["code"].items() if key != "rewards.0"} == {
        "environment": ["game.py"],
        "algorithm": ["mine.py"],
    }


@pytest.mark.slow
def test_allowed_changes_are_recorded_with_their_step_and_outlive_a_crash(config, monkeypatch, capsys):
    treadle.train(config, ["steps=1"])
    allowed = ["optimizer.lr=0.5", "checkpoint.allow_changes=true"]
    treadle.train(config, ["steps=1", *allowed])
    assert "is 0.5. The finished run is from before that" in capsys.readouterr().err and not changes(config)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 3))
        treadle.train(config, [*allowed, "checkpoint.every=2"])
    treadle.train(config, allowed)
    assert changes(config) == [(1, "changed_setting", "From step 2 on: optimizer.lr was 0.01 and is 0.5.")]
