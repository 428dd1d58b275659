"""Runs that span two Ray nodes, in separate network namespaces. It needs `unshare`, `nsenter` and `ip`."""

import os
import subprocess
import sys

import pytest
import yaml

import treadle
from tests import tiny
from tests.conftest import ROOT
from tests.launch.test_on_ray import assert_same_run

pytestmark = [pytest.mark.nodes, pytest.mark.timeout(900)]
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def on_two_nodes(config, tmp_path, monkeypatch):
    """The rewards and the data are where only the first node sees them."""
    (hidden := tmp_path / "hidden").mkdir()
    monkeypatch.chdir(hidden)
    (hidden / "rewards.py").write_text("def size(completion): return len(completion.encode())")
    data = tiny.write_rows(hidden / "train.jsonl", tiny.read_rows(tmp_path / "train.jsonl"))
    config |= {"rewards": ["rewards.py:size"], "data": {"train": data, "eval": data}, "log": {"samples": "all"}}
    (hidden / "c.yaml").write_text(yaml.safe_dump(config | {"optimizer": {"lr": 1e-3, "eps": 1e-5}}))

    def run(script):
        command = [*ISOLATED, sys.executable, "-m", "tests.two_nodes", hidden, "sh", "-c", script]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TREADLE_REHEARSE": "1", "HF_HUB_OFFLINE": "1"}
        environment["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_two_runs_in_turn_span_the_nodes_and_match_one_process(on_two_nodes, tmp_path):
    layouts = {
        "colocated": "train.devices=4 rollout.devices=4",
        "apart": "train.devices=2 train.nodes=2 rollout.devices=2 rollout.nodes=2 colocate=[]",
    }
    done = on_two_nodes(" && ".join(f"treadle train c.yaml output_dir=../{k} {v}" for k, v in layouts.items()))
    assert done.returncode == 0, done.stderr
    for name in layouts:
        folder = tmp_path / name
        theirs = treadle.train("c.yaml", [f"output_dir={folder}-embedded"])
        assert_same_run(treadle.Result(folder, folder / "model", tiny.read_rows(folder / "metrics.jsonl"), []), theirs)
    assert '"shards": 2' in (tmp_path / "colocated/run.json").read_text()  # Within a node, and replicated across.


def test_a_node_that_sees_another_output_dir_is_named_before_the_first_step(on_two_nodes):
    done = on_two_nodes("treadle train c.yaml output_dir=run train.devices=2 train.nodes=2")
    assert done.returncode == 2 and "The node 10.77.0.2 does not see" in done.stderr and "step 1/" not in done.stderr
