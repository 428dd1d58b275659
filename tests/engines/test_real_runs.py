"""Whole runs with the real SGLang and vLLM."""

import asyncio
import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import treadle
from tests import tiny
from tests.engines import real
from tests.launch.test_resume import after_steps
from tests.launch.test_train import again, rows
from tests.processes import alive, descendants, eventually
from treadle.config import load_config
from treadle.engines.servers.api import HttpClient, Launch
from treadle.engines.servers.process import ServerProcess
from treadle.engines.servers.server import SERVER_APIS
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.model.loading import find_model

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
EACH = pytest.mark.parametrize("engine", ["sglang", "vllm"])


@pytest.fixture
def config(base_config, tmp_path):
    return base_config | {
        "model": tiny.save_model(tmp_path / "model", "llama", **real.WIDE_HEADS),
        "sampling": {"max_tokens": 8, "temperature": 0.7},
        "optimizer": {"lr": 1e-2, "eps": 1e-5},
        "sync": {"bucket_mb": 0.03},
        "ray": {"device": "cpu"},
    }


def servers(root=None):
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[3:4] in (["sglang.launch_server"], ["vllm.entrypoints.cli.main"]):
                found.append(process)
    return found


def assert_in_step(result, limit=1e-3):
    assert all(line["logprob_gap"] < limit for line in result.metrics) and result.metrics[0]["grad_norm"] > 0


@EACH
def test_colocated_with_scrambled_sleep_it_learns_and_leaves_no_key(cluster, config, engine):
    with treadle.Run(config, [*real.launching(engine), "rollout.sleep_level=2", "steps=25"]) as run:
        (server,) = servers()
        words, listening = (
            server.cmdline(),
            {link.laddr.ip for link in server.net_connections() if link.status == "LISTEN"},
        )
        link = run._training.roles.groups["rollout"].run(lambda replica: replica.server.api.http)[0]
        with pytest.raises(treadle.RunError, match="401"):
            asyncio.run(
                HttpClient(link.url, "wrong", 10).post({"sglang": "/pause_generation", "vllm": "/pause"}[engine])
            )
        result = run.train()
    assert_in_step(result)
    assert result.metrics[0]["reward"] < 0.7 and result.metrics[-1]["reward"] > 0.9
    stored = [path.read_bytes() for path in result.output_dir.rglob("*") if path.is_file()]
    assert (result.output_dir / "logs/rollout-0.log").stat().st_size and listening == {"127.0.0.1"}
    assert not any(link.key.encode() in text for text in (*stored, " ".join(words).encode()))
    eventually(lambda: not servers())


@EACH
def test_apart_a_server_that_is_killed_in_mid_rollout_is_replaced(cluster, config, engine, monkeypatch):
    def sabotage(replica):
        api, generate = replica.server.api, replica.server.api.generate

        async def fatal(*arguments):
            reply = await generate(*arguments)
            for server in servers():
                server.kill()
            return reply

        api.generate = fatal

    after_steps(monkeypatch, lambda step: step == 2 and engines.run(sabotage))
    with treadle.Run(
        config, [*real.launching(engine), "train.devices=2", "steps=5", "train.lora={}", "sync.delta=true"]
    ) as run:
        engines = run._training.roles.groups["rollout"]
        result = run.train()
    assert_in_step(result)
    assert len(result.metrics) == 5 and [event["event"] for event in rows(result, "events")] == ["restart"]


@EACH
def test_killing_treadle_leaves_no_server(config, engine, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config | {"rewards": ["repetition"], "steps": 10**6}))
    command = [
        sys.executable,
        "-m",
        "treadle",
        "train",
        tmp_path / "c.yaml",
        *real.launching(engine),
        "sync.transport=disk",
    ]
    with subprocess.Popen(command, env={k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}) as run:
        eventually(lambda: (tmp_path / "run/metrics.jsonl").exists() or run.poll(), 600)
        children, theirs = descendants(run.pid), servers(run.pid)
        run.kill()
    assert theirs
    eventually(lambda: not any(map(alive, children)), 10)


@EACH
@pytest.mark.parametrize(
    "options",
    [["sampling.temperature=1"], ["algorithm.renormalize=true", "colocate=[[train, rollout, teacher]]"]],
    ids=["at 1", "at 0.7, colocated"],
)
def test_as_a_teacher_it_gives_the_trainers_own_loss(cluster, config, engine, options, tmp_path):
    teacher = tiny.save_model(tmp_path / "teacher", "llama", seed=1, **real.WIDE_HEADS)
    common = ["algorithm.name=gkd", f"teacher.model={teacher}", "teacher.top_k=64", options[0]]
    theirs = again(config, "server", *common, *options, "teacher.devices=1", *real.launching(engine, "teacher"))
    ours = again(config, "inside", *common)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in theirs.metrics] == pytest.approx([line[key] for line in ours.metrics], rel=1e-3)


def test_r3_from_sglang(cluster, config, tmp_path):
    model = tiny.save_model(tmp_path / "moe", "qwen3_moe", **real.WIDE_HEADS)
    result = again(config, "run", f"model={model}", "algorithm.router_replay=r3", *real.launching("sglang"))
    assert_in_step(result)
    assert [line["routing_disagreement"] for line in result.metrics] == [0, 0, 0]


@EACH
def test_attaching_to_a_server_that_already_runs(cluster, config, engine, tmp_path, monkeypatch):
    spec = engine_spec(
        load_config(config, [*real.launching(engine), "colocate=[]"]), "rollout", Lengths(100, 100), False
    )
    launch = Launch(replace(spec, temperature=0.7), find_model(config["model"]), "float32", False)
    with contextlib.closing(ServerProcess(SERVER_APIS[engine], launch, "", tmp_path / "log", 600)) as server:
        attach = [f"rollout.engine={engine}", f"rollout.urls={server.api.http.url}"]
        with pytest.raises(treadle.InputError, match="put that in TREADLE_ENGINE_KEY"):
            again(config, "keyless", *attach)
        monkeypatch.setenv("TREADLE_ENGINE_KEY", server.api.http.key)
        assert_in_step(again(config, "run", *attach))
        assert asyncio.run(server.api.load(10)) == 0
    assert not Path(f"{config['output_dir']}-run/sync").exists()


@pytest.mark.gpu
@EACH
@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        (1, ["rollout.sleep_level=2"]),
        (2, ["colocate=[]"]),
        (2, ["train.devices=2", "rollout.devices=2", "rollout.tensor=2"]),
    ],
    ids=["CUDA IPC", "NCCL", "tensor parallel"],
)
def test_on_gpus(config, engine, devices, layout, tmp_path):
    """It needs the engines' CUDA builds, in $TREADLE_TEST_ENGINES."""
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    model = tiny.save_model(
        tmp_path / "wide", "llama", hidden_size=256, intermediate_size=512, head_dim=64, initializer_range=0.05
    )
    assert_in_step(again(config, "run", f"model={model}", "ray.device=gpu", *real.launching(engine), *layout), 0.1)
