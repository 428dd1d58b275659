"""The command, as a real process."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.processes import alive, descendants, eventually

TREADLE = str(Path(sys.executable).with_name("treadle"))
REWARDS = """
import pathlib, re
def length(completion): return len(completion)
def broken(completion): raise ValueError("\\x1b[2J")
def stuck():
    pathlib.Path("stuck").touch()
    re.match("(a+)+b", "a" * 99)
"""


@pytest.fixture(autouse=True)
def project(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("rewards.py").write_text(REWARDS)
    config |= {"rewards": ["rewards.py:length"], "data": {"train": "train.jsonl", "eval": "train.jsonl"}}
    Path("c.yaml").write_text(yaml.safe_dump(config))


def treadle(*arguments):
    return subprocess.run([TREADLE, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_train_prints_plain_lines_when_piped_and_eval_scores_the_result():
    done = treadle("train", "c.yaml", "steps=2")
    assert done.returncode == 0, done.stderr
    assert "u:What is 0 + 0?</s>a:\nIts gold answer: 0\n" in done.stderr
    assert "\nstep 2/2  reward " in done.stderr and "\x1b" not in done.stderr
    scored = treadle("eval", "c.yaml", "model=run/model", "--json")
    line = json.loads(scored.stdout)
    assert (line.pop("model"), line.pop("sampling")["temperature"]) == ("run/model", 0)
    assert line == tiny.read_rows(Path("run/eval.jsonl"))[-1] | {"step": 0}


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    with subprocess.Popen([TREADLE, "train", "c.yaml"], stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"The trained model" not in shown:
            shown += os.read(ours, 4096)
    assert process.returncode == 0 and "━".encode() in shown and b"step 3/3" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "absent.yaml: there is no such file"),
        (["train", "c.yaml", "stesp=1"], "Did you mean `steps`?"),
        (["train", "c.yaml", "model=nobody/nothing"], "`nobody/nothing` is not a folder, or a model that the hub"),
        (["eval", "c.yaml", "data.eval=null"], "data.eval is not set"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(arguments, message):
    done = treadle(*arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_failed_run_exits_with_1():
    done = treadle("train", "c.yaml", "rewards=[rewards.py:broken]")
    assert done.returncode == 1 and 'rewards.py", line 4, in broken' in done.stderr and "\x1b" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_no_process_outlives_the_command(number):
    command = [TREADLE, "train", "c.yaml", "rewards=[{name: 'rewards.py:stuck', timeout: 600}]"]
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as process:
        eventually(Path("stuck").exists, seconds=90)
        children = descendants(process.pid)
        assert len(children) >= 4
        os.killpg(process.pid, number)
        assert process.wait(30) in (-signal.SIGKILL, 130)
    eventually(lambda: not any(map(alive, children)), seconds=10)


def test_help_and_reward_workers_do_not_import_torch():
    check = "import sys, treadle.cli, treadle.config, treadle.rewards.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "also"),
    [(["--help"], "cloudpickle numpy PIL pydantic rich ruamel"), (["data", "rows.jsonl"], "")],
    ids=["help", "data"],
)
def test_the_quick_commands_import_nothing_heavy(arguments, also):
    Path("rows.jsonl").write_text('{"question": "What is 1 + 1?", "answer": "2"}\n')
    command = [sys.executable, "-X", "importtime", "-m", "treadle", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip().split(".")[0] for line in lines}
    heavy = f"datasets fsspec huggingface_hub openpyxl pandas pyarrow ray sympy torch transformers {also}"
    assert "typer" in imported and not imported & set(heavy.split())
