"""The torchrun launcher on one node. Since torchrun's store would listen beyond loopback, the test does its part."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import yaml

import treadle
from tests import tiny
from tests.launch.test_on_ray import assert_same_run
from treadle.runtime.process_groups import host_store


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.timeout(600)
def test_colocated_workers_match_one_process(config, tmp_path, device):
    size = min(2, torch.cuda.device_count()) if device == "gpu" else 1
    (rewards := tmp_path / "rewards.py").write_text("def size(completion): return len(completion.encode())")
    config |= {"rewards": [f"{rewards}:size"], "precision": "fp32", "log": {"samples": "all"}}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"optimizer": {"lr": 1e-3, "eps": 1e-5}}))
    store = host_store("127.0.0.1", timedelta(seconds=300))
    job = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0"}
    layout = ["runtime=torchrun", f"ray.device={device}", f"train.devices={size}", f"rollout.devices={size}"]
    command = [sys.executable, "-m", "treadle", "train", file, *layout]
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    ranks = [subprocess.Popen(command, env=os.environ | job | place) for place in places]
    try:
        assert [rank.wait() for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    folder = tmp_path / "run"
    ours = treadle.Result(folder, folder / "model", tiny.read_rows(folder / "metrics.jsonl"), [])
    assert_same_run(ours, treadle.train(file, [f"output_dir={folder}-embedded"]))
