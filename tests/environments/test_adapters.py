"""Each adapter against its real library. `make test-environments` runs these in a network with nothing else in it."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import treadle
from tests import tiny
from tests.conftest import ROOT
from tests.launch.test_train import rows
from tests.rollout.test_environments import call, scripted
from treadle.config import load_config
from treadle.config.data import DataConfig
from treadle.config.rollout import CodeConfig
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING
from treadle.system.pool import ProcessError

pytestmark = pytest.mark.environments
HERE = Path(__file__).parent
MCP = [sys.executable, str(HERE / "mcp_server.py")]
ASKED = [{"role": "user", "content": "Go."}]


def python_of(library):
    return str(ROOT / ".engines" / library / "bin/python")


@pytest.fixture
def config(base_config):
    small = {"batch": {"prompts": 1, "samples": 4}, "episode": {"turns": 3, "workers": 1}}
    return base_config | small | {"steps": 2, "log": {"samples": "all"}}


def two_steps(config, data=None, overrides=()):
    if data:
        tiny.write_rows(Path(config["data"]["train"]), data)
    result = treadle.train(config, overrides)
    assert [line["step"] for line in result.metrics] == [1, 2]
    assert all(line["logprob_gap"] < 1e-4 and not line["unscored"] for line in result.metrics)
    assert all(line["grad_norm"] > 0 for line in result.metrics)
    return rows(result, "samples")


@contextlib.contextmanager
def serving(command, *more):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, str(port), *more]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_mcp_trains(config):
    with serving(MCP) as url:
        samples = two_steps(config | {"tools": [{"name": "mcp", "args": {"url": f"{url}/mcp", "only": "note"}}]})
    assert all("Keeps a note." in it["prompt"] and "crash" not in it["prompt"] for it in samples)


@pytest.mark.parametrize(("per_episode", "kept"), [(False, "2 kept"), (True, "1 kept")])
def test_mcp_answers_calls_and_outlives_its_server(per_episode, kept):
    tools = [CodeConfig(name="mcp", args={"command": MCP, "per_episode": per_episode})]
    noting = [call("note", text="a"), call("refuse"), "Done."]
    first, second, crashed, after = scripted("tools", tools, noting, noting, [call("crash"), "Oh."], noting)
    assert "1 kept" in first[1][1] and "Not today." in first[1][2] and first[0].tool_errors == 1
    assert kept in second[1][1] and crashed[0].tool_errors == 1 and "1 kept" in after[1][1]


def test_gymnasium_trains(config):
    args = {"id": "FrozenLake-v1", "options": {"is_slippery": False}, "actions": list("ldru"), "invalid_reward": -1}
    environment = {"environment": {"name": "gymnasium", "args": args}, "algorithm": {"credit": "turn"}}
    samples = two_steps(config | environment, [{"seed": 1}])
    assert all(it["turns"][0]["prompt"] == "u:[S]FFF\nFHFH\nFFFH\nHFFG</s>a:" for it in samples)


def test_the_examples_lake_can_be_crossed(monkeypatch):
    monkeypatch.chdir(ROOT)
    lake = load_config("examples/frozen_lake/config.yaml").environment
    moves = ["Hm.", "Not up, but DOWN.", "down", "right", "right", "down", "right"]
    ((played, read),) = scripted("environment", lake, moves, history=False)
    assert played.turn_rewards == [-0.1, *[0.1] * 5, 1] and played.metrics == {"won": 1, "invalid_actions": 1}
    assert "Safe moves: left, right, up." in read[-1]


def test_reasoning_gym_trains(config):
    data = {"train": "reasoning-gym::chain_sum?max_terms=2#6", "eval": "reasoning-gym::chain_sum#2"}
    samples = two_steps(config | {"data": data, "episode": {}, "rewards": ["reasoning_gym", *config["rewards"]]})
    assert all(0 <= it["rewards"]["reasoning_gym"] < 1 and it["answer"] for it in samples)


@pytest.mark.parametrize("task", ["chain_sum", "countdown", "n_queens", "word_sorting", "rearc", "arc_agi"])
def test_reasoning_gym_knows_its_own_answers_and_holds_tasks_out(task):
    from treadle.rewards.generated import score

    sets = [Rows([f"reasoning-gym::{task}#3"], DataConfig(), splits) for splits in (TRAINING, HELD_OUT)]
    made = [it.read(index) for it in sets for index in it.chosen]
    assert len({row["question"] for row in made}) == 6
    assert all(score(f"So <answer>{row['answer']}</answer>", row) == 1 > score("No.", row) for row in made)


@pytest.mark.parametrize(
    ("source", "message"),
    [("chain_sun", "mean `chain_sum`"), ("chain_sum?max_term=2", "`max_terms`"), ("chain_sum?max_terms=0", "cannot")],
)
def test_reasoning_gym_refuses(source, message):
    with pytest.raises(treadle.InputError, match=message):
        Rows([f"reasoning-gym::{source}"], DataConfig())


def test_openenv_trains_with_more_episodes_than_sessions(config):
    with serving([python_of("openenv"), str(HERE / "openenv_server.py")], "echo") as url:
        environment = {"name": "openenv", "args": {"url": url, "action": "message", "observation": "text"}}
        data = [{"seed": 7, "env_config": {"greeting": "Hi"}}]
        samples = two_steps(config | {"environment": environment, "rewards": []}, data)
        script = ["no object", '{"word": "a"}', 'So: {"message": "abcd"}']
        ((played, read),) = scripted("environment", CodeConfig(name="openenv", args={"url": url}), script)
        with pytest.raises(ProcessError, match="Did you mean `message`"):
            scripted("environment", CodeConfig(name="openenv", args={"url": url, "action": "mesage"}), script)
    assert all(it["turns"][0]["prompt"] == "u:Hi 7</s>a:" and it["environment"] == {"turn": 2} for it in samples)
    assert played.turn_rewards == [0, 0, 0.5] and "message: Field required" in read[2]


def test_openenv_tools_reward_and_end_the_episode():
    with serving([python_of("openenv"), str(HERE / "openenv_server.py")], "sums") as url:
        sums, script = CodeConfig(name="openenv", args={"url": url, "tools": True}), [call("add", amount=2)]
        ((played, read),) = scripted("environment", sums, [*script, call("add", amount=3), "Unsaid."], messages=ASKED)
    assert played.turn_rewards == [0, 1] and "Adds to the total." in read[0] and "\nNow 2\n" in read[1]


@pytest.fixture
def verifiers(monkeypatch, tmp_path):
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        pytest.fail("verifiers is tested only without a network. Run `make test-environments`.")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(HERE)
    return {"name": "verifiers", "args": {"python": python_of("verifiers"), "taskset": "plain-taskset"}}


def test_verifiers_trains_on_this_machine(config, verifiers):
    samples = two_steps(config | {"environment": verifiers, "rewards": []}, [{"task": 1}, {"task": 2}])
    for sample in samples:
        assert f"Why {sample['environment']['number']:.0f}?" in sample["prompt"]
        assert sample["reward"] == sample["rewards"]["ascii"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, r"judges\.0\.base_url is not set"),
        ({"agent": {"harness": {"id": "bash"}}}, "runs the model's code"),
    ],
)
def test_verifiers_uses_no_hosted_judge_and_no_shell_unasked(verifiers, env, message):
    with pytest.raises(ProcessError, match=message):
        scripted("environment", CodeConfig(name="verifiers", args=verifiers["args"] | {"env": env}), ["Hi."])


SWIFT = {
    "rlhf_type": "grpo",
    "external_plugins": str(HERE / "swift_plugin.py"),
    "global_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 8,
    "train_iters": 2,
    "max_turns": 2,
    "report_to": "none",
    "use_vllm": False,
    "beta": 0,
    "colocate_groups": [["train", "rollout"]],
}


@pytest.fixture(params=["stand-ins", "ms-swift"])
def swift(request, config, monkeypatch):
    """Its pins keep ms-swift from being installed beside Treadle, but its schedulers can be put on the path."""
    if request.param == "ms-swift":
        monkeypatch.syspath_prepend(ROOT / ".engines/swift")
    return SWIFT | {"model": config["model"], "dataset": config["data"]["train"], "output_dir": config["output_dir"]}


def test_a_swift_environment_trains_with_no_reward_function(swift):
    data = [{"messages": ASKED, "env_config": {"turns": 5}}]
    tiny.write_rows(Path(swift["dataset"]), data)
    gym = {"multi_turn_scheduler": "gym_scheduler", "gym_env": "count", "use_gym_env": True, "reward_weights": [2]}
    for sample in two_steps(swift | gym, overrides=["episode.workers=1", "algorithm.credit=turn"]):
        first, second = sample["turns"]
        assert first["prompt"] == "s:Count.</s>u:5 left</s>a:" and second["prompt"].endswith("u:4 left</s>a:")
        assert sample["reward"] == first["reward"] + second["reward"]


def test_a_swift_scheduler_trains_and_its_reward_reads_the_whole_episode(swift):
    tiny.write_rows(Path(swift["dataset"]), [{"messages": ASKED, "solution": "42"}])
    again = {"multi_turn_scheduler": "again", "reward_funcs": "whole"}
    samples = two_steps(swift | again, overrides=["episode.workers=1", "rewards.0.workers=1"])
    assert all(it["prompt"].endswith("u:Again, 42</s>a:") for it in samples)


def test_swifts_tip_takes_a_wrong_answer_back(swift, request):
    tips = CodeConfig(name="swift", args={"scheduler": "math_tip_trick", "max_turns": 3, "tokenizer": swift["model"]})
    scripts = ["Six. <answer>6</answer>", "<answer>7</answer>", "Unsaid."], ["<answer>7</answer>", "Unsaid."]
    (_, wrong), (_, right) = scripted("environment", tips, *scripts, row={"solution": "7"}, messages=ASKED)
    assert len(wrong) == 2 and len(right) == 1
    assert wrong[1].startswith("u:Go.</s>a:Six. ") and wrong[1].endswith("I made a mistake,")
    assert ("I think" in wrong[1]) == ("stand-ins" in request.node.name)
