"""`eval --to`, `compare` and `sweep`."""

import json
import random
import shutil
import statistics
from pathlib import Path

import pytest
import typer.main

import treadle
from tests import tiny
from tests.conftest import ROOT
from treadle import InputError, RunError
from treadle.cli import app
from treadle.config.grid import grid_of
from treadle.runs.comparison import _student, paired


@pytest.fixture
def command(capsys):
    def call(*words):
        capsys.readouterr()
        typer.main.get_command(app).main(list(map(str, words)), standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return call


@pytest.fixture
def file(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def ascii(completion):\n    return sum(map(str.isascii, completion)) / 8\n")
    changes = {"rewards": [{"name": "mine.py:ascii", "workers": 1}], "steps": 1, "log": {"samples": 1}}
    Path("c.yaml").write_text(json.dumps(config | changes | {"data": {"train": "train.jsonl", "eval": "train.jsonl"}}))
    return "c.yaml"


def test_every_sample_is_written_with_its_row_and_rows_pair_in_any_order(file, command, config):
    rows = tiny.read_rows(Path("train.jsonl"))
    sampled = ["eval.temperature=0.7", "eval.samples=2", "data.eval=null", "data.holdout=4"]
    summary = command("eval", file, *sampled, "--to", "new/a.jsonl", "--json")
    lines = tiny.read_rows(Path("new/a.jsonl"))
    assert (summary["model"], summary["sampling"]["temperature"], len(lines)) == (config["model"], 0.7, 8)
    assert all(it["row"] == rows[it["index"]] and it["row"]["question"] in it["prompt"] for it in lines)
    assert statistics.fmean(it["reward"] for it in lines) == pytest.approx(summary["reward"])
    Path("b.jsonl").write_text("".join(json.dumps(it | {"reward": it["reward"] + 1}) + "\n" for it in lines[::-1]))
    first, *_ = command("compare", "new/a.jsonl", "b.jsonl", "--json")["differences"]
    assert first["difference"] == pytest.approx(1) and first["interval"][0] == pytest.approx(1 - 3.182 / 12**0.5)
    with pytest.raises(InputError, match="is not what an evaluation wrote"):
        treadle.evaluate(file, to="train.jsonl")
    for bad, why in {"train.jsonl": "is not a file that", "absent": "is neither a run"}.items():
        with pytest.raises(InputError, match=why):
            command("compare", "b.jsonl", bad)


@pytest.mark.slow
def test_a_sweep_pools_its_seeds_and_resumes(file, command):
    words = ["sweep", file, "output_dir=grid", "--grid", "optimizer.lr=0,0.05", "--seeds", 2, "--json"]
    result = command(*words)
    assert result["settings"] == {"optimizer.lr": [0, 0.05]} and len(result["runs"][1]["members"]) == 2
    (difference,) = result["differences"]
    last = [tiny.read_rows(Path(run, "eval.jsonl"))[-1]["reward"] for run in result["runs"][1]["members"]]
    assert difference["prompts"] == 10 and difference["mean"] == pytest.approx(statistics.fmean(last))
    kept, lost = (Path(run) for run in result["runs"][1]["members"])
    written = (kept / "metrics.jsonl").stat().st_mtime_ns
    shutil.rmtree(lost)
    assert command(*words) == result and (kept / "metrics.jsonl").stat().st_mtime_ns == written
    command("eval", file, f"model={kept}", "--to", "after.jsonl")
    assert command("compare", kept, "after.jsonl", "--json")["differences"][0]["interval"] == [0, 0]
    assert "evaluated at step" in command("compare", f"{kept}@0", kept)
    with pytest.raises(InputError, match="only at steps 0, 1"):
        command("compare", f"{kept}@7", kept)


@pytest.mark.slow
def test_a_sweep_checks_every_point_first_and_outlives_a_run_that_fails(file, command):
    with pytest.raises(InputError, match=r"batch\.samples"):
        command("sweep", file, "output_dir=grid", "--grid", "batch.samples=2,-1")
    assert not Path("grid").exists()
    Path("bad.py").write_text("def fails(reply):\n    raise OSError\n")
    with pytest.raises(RunError, match="1 of 2 runs failed"):
        command("sweep", file, "output_dir=grid", "--grid", "rewards.0.name=bad.py:fails,mine.py:ascii")
    assert len(list(Path("grid").glob("*/model"))) == 1


@pytest.mark.slow
def test_each_run_of_a_sweep_has_its_own_url(file, command, tmp_path):
    store = ["checkpoint.keep=1", f"checkpoint.to=file://{tmp_path}/bucket/"]
    result = command("sweep", file, "output_dir=grid", *store, "--seeds", 2, "--json")
    assert list(result["settings"]) == ["seed"]
    assert sorted(it.parent.name for it in tmp_path.glob("bucket/*/checkpoints")) == ["seed=0", "seed=1"]


def test_a_run_of_the_first_release_is_compared_by_its_samples(command, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/release-0.1/run", tmp_path / "run")
    shutil.copytree(ROOT / "tests/fixtures/release-0.1/finished", run, dirs_exist_ok=True)
    result = command("compare", f"{run}@0", run, "--json")
    first, *_, last = tiny.read_rows(run / "eval.jsonl")
    assert list(result["settings"]) == ["evaluated at step"]
    assert result["differences"][0]["difference"] == pytest.approx(last["reward"] - first["reward"])


def test_the_grid():
    grid = grid_of(["rewards=[a, b],[c]", 'data.system="x, y",A/b'])
    assert len(grid) == 4 and next(iter(grid.values())) == ["rewards=[a, b]", 'data.system="x, y"']
    assert not any("/" in name for name in grid) and list(grid_of(["seed=1,2"])) == ["seed=1", "seed=2"]
    for bad in (["seed"], ["seed=1"], ["seed=1,1"], ["seed=1,2", "seed=3"], ["seed=1,"], ["output_dir=a,b"]):
        with pytest.raises(InputError):
            grid_of(bad)


@pytest.mark.parametrize(("prompts", "seeds", "gain"), [(20, 1, 0), (100, 1, 0.05), (50, 3, 0)])
def test_the_interval_holds_the_truth_95_times_in_100(prompts, seeds, gain):
    rng, held = random.Random(0), 0
    for _ in range(200):
        chances = [rng.uniform(0.2, 0.7) for _ in range(prompts)]
        luck = [[more + rng.uniform(-0.2, 0.2) * (seeds > 1) for _ in range(seeds)] for more in (0, gain)]
        low, high = paired(*([[rng.random() < it + more for it in chances] for more in arm] for arm in luck))[
            "interval"
        ]
        held += low <= gain <= high
    assert held >= 186


def test_pairing_sees_a_small_steady_gain_and_a_few_wins_prove_nothing():
    before = [number / 50 for number in range(50)]
    assert paired([before], [[it + 0.01 for it in before]])["verdict"] == "higher"
    assert paired([[0] * 100], [[1] * 4 + [0] * 96])["verdict"] == "within noise"
    assert [_student(it) for it in (5, 10, 100)] == pytest.approx([2.571, 2.228, 1.984], abs=4e-3)
