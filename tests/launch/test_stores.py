"""Whole runs with `checkpoint.to` and `checkpoint.storage`, against runs with neither."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import treadle
from tests.launch.test_resume import assert_identical, unbroken
from tests.launch.test_train import rows, weights
from treadle.cli import app
from treadle.config import load_config
from treadle.errors import InputError
from treadle.launch.roles import _folder_check
from treadle.runs.sharing import SharedFolderCheck

pytestmark = pytest.mark.slow
STORAGE = """
from pathlib import Path
import torch.distributed.checkpoint as dcp

class Noted(dcp.DefaultSavePlanner):
    def create_global_plan(self, plans):
        Path(NOTE).write_text(str(len(plans)))
        return super().create_global_plan(plans)

def make(folder):
    return {"writer": dcp.FileSystemWriter(folder), "reader": dcp.FileSystemReader(folder), "save_planner": Noted()}
"""


@pytest.fixture
def config(resumable, tmp_path):
    return resumable | {"checkpoint": {"every": 2, "to": f"file://{tmp_path}/store"}, "eval": {"every": 2}}


def export(*arguments):
    done = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def test_a_new_machine_resumes_exports_and_branches(config, tmp_path):
    url, run = config["checkpoint"]["to"], Path(config["output_dir"])
    plain = config | {"checkpoint": {}}
    half = treadle.train(config, ["steps=2"])
    assert not (run / "checkpoints").exists()
    export(run, "--to", tmp_path / "half")
    assert_same_weights(tmp_path / "half", half.model_dir)
    with pytest.raises(InputError, match=f"keeps its checkpoints at {url}"):
        treadle.train(plain)
    shutil.rmtree(run)
    with pytest.raises(InputError, match=f"checkpoint.to: {url} holds a run that differs"):
        treadle.train(config, ["seed=7"])
    with pytest.raises(InputError, match="--restart cannot set aside"):
        treadle.train(config, restart=True)
    whole = treadle.train(config)
    assert_same_weights(whole.model_dir, (expected := unbroken(plain)).model_dir)
    assert_identical(whole, expected)
    export(f"{url}@2", "--to", tmp_path / "from-url")
    assert_same_weights(tmp_path / "from-url", tmp_path / "half")
    branch = config | {"output_dir": f"{run}-branch", "checkpoint": {"to": f"{url}-branch"}}
    with treadle.Run(branch, start_from=f"{url}@2"):
        pass
    shutil.rmtree(branch["output_dir"])
    assert_identical(treadle.train(branch, start_from=f"{url}@2"), expected)


def test_a_pinned_model_and_a_critic_reach_the_new_machine(config, tmp_path):
    first = treadle.train(config | {"output_dir": str(tmp_path / "first"), "checkpoint": {"keep": 0}, "steps": 1})
    config |= {"model": str(first.output_dir), "algorithm": "ppo", "eval": {"every": 2}}
    expected = unbroken(config)
    treadle.train(config, ["steps=2"])
    for folder in (first.output_dir, config["output_dir"]):
        shutil.rmtree(folder)
    assert_identical(treadle.train(config), expected)


def test_a_command_stops_once_another_has_taken_its_run(config, tmp_path):
    with pytest.raises(treadle.RunError, match="has taken over the run"), treadle.Run(config) as run:
        later = treadle.train(config | {"output_dir": str(tmp_path / "later")})
        run.train()
    export(config["checkpoint"]["to"], "--to", tmp_path / "export")
    assert_same_weights(tmp_path / "export", later.model_dir)


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_a_trainer_that_does_not_see_the_folder(cluster, config, monkeypatch, lora):
    options = ["ray.device=cpu", "train.devices=2", f"train.lora={lora}", "steps=2"]
    expected = unbroken(config, *options)
    make = SharedFolderCheck.__init__
    monkeypatch.setattr(SharedFolderCheck, "__init__", lambda self, *given: (make(self, *given), self.close())[0])
    ours = treadle.train(config, options)
    torch.testing.assert_close(weights(ours.model_dir), weights(expected.model_dir), atol=1e-6, rtol=0)
    names = [{path.relative_to(it.output_dir) for path in it.output_dir.glob("[am]*/*")} for it in (ours, expected)]
    assert names[0] == names[1]


def test_what_still_needs_a_shared_folder_says_so(config, tmp_path):
    (check := _folder_check(load_config(config, ["runtime=ray", "sync.transport=disk"]), tmp_path)).close()
    with pytest.raises(InputError, match="since the weights reach the engines through it"):
        check.before(False, print)
    with pytest.raises(InputError, match=r"checkpoint\.to: the node .* cannot read"):
        _folder_check(load_config(config), tmp_path).before(True, print)


def test_torchs_own_storage_saves_on_two_ranks_and_loads_on_others(cluster, resumable, tmp_path):
    (tmp_path / "storage.py").write_text(f"NOTE = {str(tmp_path / 'note')!r}" + STORAGE)
    name, run = f"{tmp_path}/storage.py:make", Path(resumable["output_dir"])
    ours = resumable | {"checkpoint": {"storage": name}}
    sharded = ["steps=2", "train.devices=2", "ray.device=cpu"]
    half = treadle.train(ours, sharded)
    assert (tmp_path / "note").read_text() == "2" and len(list(run.glob("checkpoints/*/storage/*.distcp"))) == 2
    export(run, "--storage", name, "--to", tmp_path / "export")
    assert_same_weights(tmp_path / "export", half.model_dir)
    with pytest.raises(InputError, match=r"was written by a checkpoint\.storage"):
        treadle.train(resumable)
    shutil.rmtree(half.model_dir)
    assert_same_weights(treadle.train(ours, [*sharded, "train.tensor=2"]).model_dir, tmp_path / "export")
    resumed, expected = treadle.train(ours), unbroken(resumable)
    torch.testing.assert_close(weights(resumed.model_dir), weights(expected.model_dir), atol=2e-4, rtol=0)
    (file,) = run.glob("checkpoints/step-000004/storage/*.distcp")
    file.write_bytes(file.read_bytes()[:-1])
    assert rows(treadle.train(ours, ["steps=5"]), "events")[-2]["event"] == "corrupt_checkpoint"


@pytest.mark.parametrize("step", ["", "@2"])
def test_a_model_from_a_run_whose_store_is_out_of_reach(config, tmp_path, step):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "other/model").mkdir(parents=True)
    (tmp_path / "other/run.json").write_text(json.dumps({"format": 1, "checkpoints": f"file://{tmp_path}/loop"}))
    with pytest.raises(InputError, match=r"loop/checkpoints cannot be reached"):
        treadle.train(config | {"model": f"{tmp_path}/other{step}"})
