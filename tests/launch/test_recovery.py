"""Workers are killed and frozen in mid-run, and the run ends as if they had not been."""

import json
import os
import signal

import pytest
import torch

import treadle
from tests.launch.test_on_ray import TWO, assert_same_run
from tests.launch.test_resume import after_steps, assert_identical, unbroken
from tests.launch.test_train import rows
from tests.processes import alive, eventually, running
from treadle.algorithms.grpo import Algorithm

KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP
LAYOUTS = {"colocated": TWO, "apart": [*TWO, "colocate=[]"]}


@pytest.fixture
def config(resumable):
    return resumable


def workers(run, role):
    return run.groups()[role]


def in_generation(run, number):
    """The replica goes in the middle of decoding."""

    def sabotage(replica):
        scheduler, step = replica.engine._scheduler, replica.engine._scheduler.step
        fatal = replica.engine.passes + 3 if os.environ["RANK"] == "1" else -1
        scheduler.step = lambda v: os.kill(os.getpid(), number) if replica.engine.passes == fatal else step(v)

    workers(run, "rollout").run(sabotage)


def signal_rank(role):
    return lambda run, number: os.kill(workers(run, role).run(lambda _: os.getpid())[-1], number)


def signal_module(module):
    return lambda _, number: eventually(lambda: running(module))[-1].send_signal(number)


VICTIMS = {
    "engine": (in_generation, "restart", "the engine is replaced"),
    "idle engine": (signal_rank("rollout"), "restart", "the engine is replaced"),
    "trainer": (signal_rank("train"), "restart", "all the workers start again"),
    "writer": (signal_module("treadle.checkpoint.writer"), "failed_checkpoint", "It is tried again"),
    "reward": (signal_module("treadle.rewards.worker"), "reward_worker", "A new one redid its call"),
}


def train_with(faults, config, layout, monkeypatch):
    """`faults` has a victim and a signal for some steps. An idle engine goes before the update, and the rest after."""
    faults, update = dict(faults), Algorithm.step

    def strike(step, idle):
        if step in faults and (faults[step][0] == "idle engine") == idle:
            victim, number = faults.pop(step)
            VICTIMS[victim][0](run, number)

    with monkeypatch.context() as patch:
        after_steps(patch, lambda step: strike(step, False))
        patch.setattr(Algorithm, "step", lambda self, *given: (strike(given[-1], True), update(self, *given))[1])
        options = ["ray.device=cpu", "checkpoint.every=2", "recovery.silence=6", *layout]
        with treadle.Run(config, options) as run:
            training = run._training
            run.groups = lambda: training.roles.groups
            return run.train()


def check(faults, config, layout, monkeypatch):
    config["steps"] = 7
    result = train_with(faults, config, layout, monkeypatch)
    (assert_same_run if layout else assert_identical)(result, unbroken(config))
    assert [sample["group"] for sample in rows(result, "samples")] == [n // 4 for n in range(7 * 8)]
    events = [event for event in rows(result, "events") if event["event"] != "resume"]
    for victim, _ in faults.values():
        _, kind, remedy = VICTIMS[victim]
        assert any(event["event"] == kind and remedy in event["message"] for event in events), events
    assert sum(event["event"] == "restart" for event in events) == sum(
        VICTIMS[victim][1] == "restart" for victim, _ in faults.values()
    )


def test_an_engine_a_writer_and_a_trainer_rank_are_lost_in_one_run(cluster, config, monkeypatch):
    check({1: ("engine", KILL), 3: ("writer", KILL), 5: ("trainer", KILL)}, config, TWO, monkeypatch)


@pytest.mark.slow
def test_reward_workers_are_killed_and_frozen(config, monkeypatch):
    check({1: ("reward", KILL), 3: ("reward", FREEZE)}, config, [], monkeypatch)


@pytest.mark.chaos
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("number", [KILL, FREEZE], ids=["kill", "freeze"])
def test_every_kind_of_worker_is_lost(cluster, config, layout, number, monkeypatch):
    order = {1: "engine", 2: "idle engine", 3: "writer", 4: "reward", 5: "trainer"}
    check({step: (victim, number) for step, victim in order.items()}, config, LAYOUTS[layout], monkeypatch)


@pytest.mark.slow
def test_when_one_rank_runs_out_of_memory_all_start_again_with_smaller_micro_batches(cluster, config, monkeypatch):
    def run_out(rank):
        def fail(*_):
            raise torch.OutOfMemoryError

        if os.environ["RANK"] == "1":
            rank.policy.model.model.layers[1].register_forward_pre_hook(fail)

    monkeypatch.setitem(VICTIMS, "memory", (lambda run, _: workers(run, "train").run(run_out), None, None))
    result = train_with({3: ("memory", None)}, config, TWO, monkeypatch)
    assert_same_run(result, unbroken(config))
    (restart,) = (event["message"] for event in rows(result, "events") if event["event"] == "restart")
    tokens = json.loads((result.output_dir / "run.json").read_text())["micro_batch_tokens"]
    assert (
        f"train rank 1 failed during the update: It ran out of memory, and needs train.micro_batch_tokens={tokens}."
        in restart
    )


@pytest.mark.slow
def test_restarts_are_bounded(cluster, config, monkeypatch):
    faults = {1: ("idle engine", KILL), 2: ("trainer", KILL)}
    with pytest.raises(treadle.RunError, match=r"(?s)train rank 0 died.*All 1 of recovery.restarts are used up"):
        train_with(faults, config, ["runtime=ray", "recovery.restarts=1"], monkeypatch)
    eventually(lambda: not any(alive(process.pid) for process in running("treadle.checkpoint.writer")))


@pytest.mark.slow
def test_a_checkpoint_of_one_rank_resumes_on_two_and_the_reverse(cluster, config, model_of, monkeypatch):
    config |= {"model": model_of("qwen3_moe"), "eval": {"every": 1}}
    treadle.train(config, ["steps=1"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        after_steps(patch, lambda step: step == 3 and os.kill(os.getpid(), signal.SIGTERM))
        treadle.train(config, [*TWO, "ray.device=cpu"])
    assert len(list(os.scandir(f"{config['output_dir']}/checkpoints/step-000003"))) == 5
    assert_same_run(treadle.train(config), unbroken(config))
