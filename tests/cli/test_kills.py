"""The command is killed at any moment, and the same command is run again."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

import treadle
from tests import tiny
from tests.algorithms.test_offline import pairs
from tests.cli.test_commands import TREADLE
from tests.launch.test_resume import assert_identical, unbroken
from tests.processes import alive, descendants, eventually
from treadle.checkpoint.store import CheckpointStore

RUN = Path("run")


@pytest.fixture(autouse=True)
def project(resumable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("rewards.py").write_text("def size(completion): return len(completion.encode())")
    resumable |= {"rewards": ["rewards.py:size"], "steps": 24, "checkpoint": {"every": 2, "keep": 1}}
    Path("c.yaml").write_text(yaml.safe_dump(resumable | {"eval": {"every": 6}}))


def result(folder=RUN):
    return treadle.Result(folder, folder / "model", tiny.read_rows(folder / "metrics.jsonl"), [])


def expected():
    return unbroken(yaml.safe_load(Path("c.yaml").read_text()))


@contextlib.contextmanager
def command(*overrides):
    """Nothing that it started is alive 10 seconds after the block has ended it."""
    with subprocess.Popen([TREADLE, "train", "c.yaml", *overrides], start_new_session=True) as process:
        children = set()
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                children = descendants(process.pid)
            process.kill()
    eventually(lambda: not any(map(alive, children)), seconds=10)


def until(process, *patterns):
    """Until a file appears that was not there before, or the command ends."""

    def present():
        with contextlib.suppress(FileNotFoundError):  # A draft can go while it is being listed.
            return {path for pattern in patterns for path in RUN.glob(pattern)}
        return set()

    before = present()
    while process.poll() is None and not present() - before:
        time.sleep(0.0005)


def kill_at_some_moment(rng, kind):
    saves = "checkpoints/step-*"
    with command() as process:
        if kind == "start":
            until(process, ".lock", "checkpoints/.draft-*")
            time.sleep(rng.uniform(0, 2))
        for _ in range(rng.randint(1, 2) if kind != "start" else 0):
            until(process, saves)
        if kind == "save":
            until(process, rng.choice(["checkpoints/.draft-*/rank-*", "checkpoints/.draft-*/tensors.json"]))
        elif kind == "end":
            until(process, ".model.draft")
        time.sleep(rng.uniform(0, 0.2 if kind == "step" else 0.002))
        assert kind == "end" or process.poll() is None


@pytest.mark.parametrize(
    ("seed", "kinds"),
    [
        pytest.param(0, ["save", "step"], marks=pytest.mark.slow),
        *(pytest.param(n, ["start", "save", "step", "save", "end"], marks=pytest.mark.chaos) for n in range(1, 11)),
    ],
)
def test_sigkill_at_seeded_moments_changes_no_bit(seed, kinds):
    rng = random.Random(seed)
    for kind in [*rng.sample(kinds[:-1], len(kinds) - 1), kinds[-1]]:
        kill_at_some_moment(rng, kind)
    treadle.train("c.yaml")
    assert_identical(result(), expected())
    assert [path.name for path in (RUN / "checkpoints").iterdir() if path.name != "step-000022"] == ["step-000024"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model", "ppo"])
def test_every_algorithm_outlives_sigkill(algorithm):
    config = yaml.safe_load(Path("c.yaml").read_text()) | {"algorithm": algorithm, "steps": 100}
    if algorithm == "ppo":
        config |= {"algorithm": {"name": "ppo", "kl": 0.1}, "critic": {"warmup": 1}, "steps": 24}
    else:
        data = tiny.write_rows(Path("pairs.jsonl"), pairs())
        config |= {"data": {"train": data, "eval": data}, "rewards": [], "batch": {"prompts": 2}}
    Path("c.yaml").write_text(yaml.safe_dump(config))
    for kind in ("save", "step"):
        kill_at_some_moment(random.Random(0), kind)
    assert 0 < max(CheckpointStore(RUN).steps()) < config["steps"]
    treadle.train("c.yaml")
    assert_identical(result(), expected())


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_the_save():
    with command("steps=9999") as process:
        until(process, "checkpoints/step-*")
        for child in psutil.Process(process.pid).children(recursive=True):
            if "treadle.checkpoint.writer" in child.cmdline()[2:5]:
                child.suspend()
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(1)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == 130 and CheckpointStore(RUN).steps()


@pytest.mark.slow
def test_no_process_of_a_private_ray_outlives_a_killed_driver():
    with command("steps=9999", "runtime=ray", "ray.device=cpu") as process:
        until(process, "checkpoints/step-*")
        assert process.poll() is None and len(descendants(process.pid)) > 10


@pytest.mark.slow
def test_two_runs_on_ray_at_once_and_ctrl_c():
    options = ["train.devices=2", "ray.device=cpu"]
    with command(*options, "steps=9999") as endless, command(*options, "steps=4", "output_dir=other") as other:
        assert other.wait(250) == 0
        until(endless, "checkpoints/step-*")
        children = descendants(endless.pid)
        os.killpg(endless.pid, signal.SIGINT)
        assert endless.wait(60) == 130 and not any(map(alive, children))
    assert CheckpointStore(RUN).steps() == [result().metrics[-1]["step"]]


@pytest.mark.chaos
def test_a_disk_that_is_really_full_loses_no_checkpoint():
    """On a small file system of its own: a run saves, the disk fills and the run fails, and then there is room."""
    train = f"{TREADLE} train c.yaml output_dir=disk/run"
    script = f"""
        mkdir disk; mount -t tmpfs -o size=8m none disk
        {train} steps=6
        head -c 20000 /dev/zero > disk/room; cat /dev/zero > disk/filler || rm disk/room
        {train} 2> errors || ls -A disk/run/checkpoints > left
        rm disk/filler; {train}; cp -r disk/run run
    """
    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-ec", script], check=True, stdout=sys.stderr)
    errors = Path("errors").read_text()
    assert "The checkpoint of step 8 failed" in errors and "No space left" in errors and "Traceback" not in errors
    assert Path("left").read_text().split() == ["step-000006"]
    assert_identical(result(), expected())
