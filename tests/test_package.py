"""The package as users install it, away from the checkout."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_starter_project_learns(source, tmp_path, monkeypatch):
    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, check=command[-1] != "train.devices=2")

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "wheel", "--no-deps", ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run("env/bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    run("env/bin/treadle", "init", ".")
    assert "`ray` extra" in run("env/bin/treadle", "train", "config.yaml", "train.devices=2").stderr
    run("env/bin/treadle", "train", "config.yaml")
    before, after = (
        json.loads(line)["reward"] for line in (tmp_path / "runs/starter/eval.jsonl").read_text().splitlines()
    )
    assert before < 0.6 and after > 0.9
    assert run("env/bin/treadle", "report", "runs/starter").stdout == "runs/starter/report.html\n"
