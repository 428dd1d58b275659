"""The commands that load no model."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests import tiny
from tests.cli.test_commands import TREADLE, treadle
from tests.config.test_swift import GRPO
from tests.conftest import ROOT
from treadle.config import load_config


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_data():
    Path("d.csv").write_text("Frage;Answer\na\x1b[2J;3,5\nbb;\nbb;2\n")
    first = {"messages": [{"role": "user", "content": "a\x1b[2J"}], "answer": "3.5"}
    assert lines(treadle("data", "d.csv", "data.columns.prompt=frage", "--json"))[0] == first
    shown = treadle("data", "d.csv", "data.columns.prompt=frage").stdout
    assert "3 rows, of which 1 are duplicates" in shown and "shortest 2, median 2, longest 5" in shown
    assert "`answer` (2 rows), nowhere (1 rows)" in shown and "\x1b" not in shown
    assert treadle("data", "d.csv").returncode == 2


def test_score():
    rows = [{"completion": r"\boxed{\frac12}", "answer": 0.5}, {"completion": "", "answer": 1}, {"completion": "5"}]
    tiny.write_rows(Path("d.jsonl"), rows)
    assert lines(treadle("score", "d.jsonl", "--reward", "math", "--json")) == [{"reward": it} for it in (1, 0, None)]
    Path("r.py").write_text("def size(completions, **_):\n    print('noise')\n    return [len(c) for c in completions]")
    assert lines(treadle("score", "d.jsonl", "--reward", "r.py:size", "--json"))[2] == {"reward": 1}
    both = treadle("score", "d.jsonl", "--reward", "r.py:size", "--reward", "{name: regex, args: {pattern: '5'}}")
    assert "Mean reward 5.667, over 3 of 3 rows" in both.stdout


def test_convert_prints_a_config_that_loads_even_with_an_unsupported_key():
    Path("s.yaml").write_text(GRPO + "gym_env: lake")
    done = treadle("convert", "s.yaml")
    assert done.returncode == 0 and load_config(yaml.safe_load(done.stdout)).batch.updates == 4
    assert "unsupported  Treadle has no `lake`" in done.stderr and treadle("train", "s.yaml").returncode == 2


def test_init_writes_a_project_that_plans_and_overwrites_nothing(model_of):
    assert treadle("init", ".").returncode == 0
    assert (
        "which fits in a GPU's 24.00 GiB"
        in treadle("plan", "config.yaml", f"model={model_of('llama')}", "--device-memory", "24GB").stdout
    )
    Path("rewards.py").write_text("mine")
    assert treadle("init", ".").returncode == 2 and Path("rewards.py").read_text() == "mine"


@pytest.mark.slow
def test_the_schema_takes_every_example_and_no_misspelt_key():
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(treadle("schema").stdout))
    for path in [*ROOT.glob("examples/**/*.yaml"), ROOT / "src/treadle/cli/starter/config.yaml"]:
        jsonschema.validate(config := yaml.safe_load(path.read_text()), schema)
    for wrong in ({"batch": {"promts": 1}}, {"steps": 0}, {"precision": "fp8"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(config | wrong, schema)


def test_the_shell_completes_commands():
    asking = {"_TREADLE_COMPLETE": "complete_bash", "COMP_WORDS": "treadle pl", "COMP_CWORD": "1"}
    assert subprocess.check_output([TREADLE], env=os.environ | asking, text=True).split() == ["plan"]
