"""The torchrun launcher on one node. Since torchrun's store would listen beyond loopback, the tests do its part."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from tests import tiny
from tests.engines import real
from tests.launch.test_on_ray import assert_same_run
from treadle.runtime.process_groups import host_store

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def config(base_config, tmp_path):
    (rewards := tmp_path / "rewards.py").write_text("def size(completion): return len(completion.encode())")
    exact = {"precision": "fp32", "optimizer": {"lr": 1e-3, "eps": 1e-5}, "log": {"samples": "all"}}
    return base_config | exact | {"rewards": [f"{rewards}:size"]}


def train(config, size, *overrides):
    folder = Path(config["output_dir"])
    (file := folder.with_suffix(".yaml")).write_text(yaml.safe_dump(config))
    store = host_store("127.0.0.1", timedelta(seconds=300))
    job = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0"}
    command = [sys.executable, "-m", "treadle", "train", file, "runtime=torchrun", *overrides]
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    ranks = [subprocess.Popen(command, env=os.environ | job | place) for place in places]
    try:
        assert [rank.wait() for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return treadle.Result(folder, folder / "model", tiny.read_rows(folder / "metrics.jsonl"), [])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_colocated_workers_match_one_process(config, device):
    size = min(2, torch.cuda.device_count()) if device == "gpu" else 1
    ours = train(config, size, f"ray.device={device}", f"train.devices={size}", f"rollout.devices={size}")
    assert_same_run(ours, treadle.train(config, [f"output_dir={ours.output_dir}-embedded"]))


@pytest.mark.parametrize("engine", real.SERVERS)
def test_a_server_keeps_up_with_the_trainer(config, tmp_path, engine):
    config |= {"model": str(tiny.save_model(tmp_path / "model", "llama", **real.WIDE_HEADS))}
    metrics = train(config, 1, *real.launching(engine), "optimizer.lr=1e-2").metrics
    assert [line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in metrics] == [True] * 3
