"""The real SGLang and vLLM across two nodes, and joining and leaving a run."""

import contextlib
import secrets
from dataclasses import replace
from pathlib import Path

import pytest

import treadle
from tests import tiny
from tests.engines import real
from tests.engines.test_real_runs import EACH, assert_in_step, config  # noqa: F401
from tests.launch.test_two_nodes import events, on_both, on_two_nodes, recipe  # noqa: F401
from tests.processes import eventually
from treadle.config import load_config
from treadle.engines.servers.api import Launch
from treadle.engines.servers.process import ServerProcess
from treadle.engines.servers.server import SERVER_APIS
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.model.loading import find_model
from treadle.runs.services import read_services

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]


@EACH
def test_one_server_on_two_nodes_follows_the_trainer_and_is_replaced_whole(on_two_nodes, engine, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|0")  # On a CPU it otherwise wants a NUMA node for each rank.
    follower = "kill -9 $(pgrep -f -- '^[^ ]+ -P -m (sglang|vllm).* --node-rank 1')"  # In these namespaces alone.
    Path("after-1").write_text(follower)
    options = " ".join([*real.launching(engine), "rollout.tensor=2", "rollout.sleep_level=2", "checkpoint.keep=0"])
    on_two_nodes(on_both(f"{recipe('--nnodes=2')} {options}"))
    metrics = tiny.read_rows(Path("run/metrics.jsonl"))
    assert_in_step(treadle.Result(Path("run"), Path("run/model"), metrics, []))
    assert len(metrics) == 3 and events() == ["restart"] and Path("run/logs/rollout-0-node-1.log").stat().st_size


@EACH
def test_servers_join_leave_and_die_while_a_run_goes_on(cluster, config, engine, tmp_path, monkeypatch):  # noqa: F811
    spec = engine_spec(
        load_config(config, [*real.launching(engine), "colocate=[]"]), "rollout", Lengths(100, 100), False
    )
    launch = Launch(replace(spec, temperature=0.7), find_model(config["model"]), "float32", False)
    monkeypatch.setenv("TREADLE_ENGINE_KEY", key := secrets.token_hex(24))
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(secrets, "token_hex", lambda _: key)
            one, two = (
                stack.enter_context(contextlib.closing(ServerProcess(SERVER_APIS[engine], launch, "", log, 900)))
                for log in (tmp_path / "one", tmp_path / "two")
            )

        def states():
            return {it["url"]: it["state"] for it in read_services(Path(config["output_dir"]))["services"]}

        def change_to(*servers):
            (tmp_path / "new").write_text("\n".join(urls := [server.api.http.url for server in servers]))
            (tmp_path / "new").replace(tmp_path / "servers.txt")
            return dict.fromkeys(urls, "up")

        change_to(one)
        options = [f"rollout.engine={engine}", f"rollout.urls=file:{tmp_path}/servers.txt", "steps=4"]
        with treadle.Run(config, options) as run:
            for step in run.steps():
                if step.number in (2, 3):
                    wanted = change_to(two) if step.number == 2 else change_to(one, two)
                    eventually(lambda: states() == wanted, 300)  # noqa: B023
                elif step.number == 4:
                    two.close()
                step.learn(step.sample())
        metrics = tiny.read_rows(Path(config["output_dir"], "metrics.jsonl"))
    assert_in_step(treadle.Result(tmp_path, tmp_path, metrics, []))
    assert len(metrics) == 4
