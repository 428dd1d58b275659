"""Users' own loops, against `treadle.train` and against runs that were never broken."""

import contextlib
import json
import os
import runpy
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import treadle
from tests.conftest import ROOT
from tests.launch.test_resume import after_steps, assert_identical, unbroken
from tests.launch.test_train import rows, weights
from treadle.checkpoint.store import CheckpointStore
from treadle.errors import WorkerLost
from treadle.trainer.rank import Rank

BASELINE = f"algorithm.name={ROOT}/examples/custom_algorithm/running_baseline.py:RunningBaseline"


@pytest.fixture
def config(resumable):
    return resumable


def example(name):
    return runpy.run_path(f"{ROOT}/examples/loops/{name}.py")["main"]


def elsewhere(config):
    return config | {"output_dir": f"{config['output_dir']}-other"}


def busy_loop(config, overrides=(), meanwhile=lambda step: None):
    """Rows of its own and the data's, changed groups, two updates a step, and state. Also returns the bodies run."""
    numbers = []
    with treadle.Run(config, [BASELINE, "checkpoint.every=2", *overrides]) as run:
        for step in run.steps():
            numbers.append(step.number)
            step.state["seen"] = [*step.state.get("seen", []), step.number]
            step.learn(step.sample())
            meanwhile(step)
            own = step.sample([f"Say {step.state['seen']}", {"question": "Why not?"}])
            step.learn([own[0], replace(own[1], episodes=own[1].episodes[:3])])
        return run.finish(), numbers


def test_the_documented_loop_is_train(config, capsys):
    assert_identical(example("callbacks")(config), unbroken(config))
    assert capsys.readouterr().out.count("best reward") == 4


@pytest.mark.parametrize("learns_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_break_ends_the_run_in_good_order_and_it_can_go_on(config, learns_first):
    with treadle.Run(config) as run:
        for step in run.steps():
            groups = step.sample()
            if step.number == 3:
                break
            step.learn(groups)
            if learns_first and step.number == 2:
                break
    folder, short = Path(config["output_dir"]), treadle.train(elsewhere(config), ["steps=2"])
    assert_identical(treadle.Result(folder, folder / "model", run.metrics, run.evals), short)
    assert json.loads((folder / "run.json").read_text())["steps"] == 2
    assert_identical(treadle.train(config), treadle.train(elsewhere(config)))


@pytest.mark.parametrize("managed", [True, False])
def test_an_error_in_the_body_finishes_nothing(config, managed):
    def loop(run):
        for step in run.steps():
            step.learn(step.sample())
            assert step.number < 3

    run = treadle.Run(config, ["checkpoint.every=2"])
    with pytest.raises(AssertionError), run if managed else contextlib.closing(run):
        loop(run)
    folder = Path(config["output_dir"])
    assert CheckpointStore(folder).steps() == [2] and not (folder / "model").exists()


@pytest.mark.slow
def test_a_signal_after_an_update_lets_the_step_end_and_all_state_resumes(config):
    expected, _ = busy_loop(elsewhere(config))
    for _ in range(2):
        with pytest.raises(SystemExit):
            busy_loop(config, meanwhile=lambda step: step.number % 2 and os.kill(os.getpid(), signal.SIGTERM))
    result, numbers = busy_loop(config)
    assert numbers == [4]
    assert_identical(result, expected)
    last = [sample for sample in rows(result, "samples") if sample["step"] == 4]
    assert [sample["group"] for sample in last] == [6] * 4 + [7] * 4 + [-3] * 4 + [-4] * 3
    assert "Say [1, 2, 3, 4]" in last[8]["prompt"] and last[8]["versions"][0] == 4
    assert all(line["logprob_gap"] < 1e-4 for line in result.metrics)


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("update", 2),
        *(
            pytest.param(*it, marks=pytest.mark.slow)
            for it in [("update", 4), ("update", 8), ("stage", 2), ("export", 1)]
        ),
    ],
)
def test_after_a_lost_worker_the_calls_are_replayed_but_no_body_runs_twice(config, method, call, monkeypatch):
    expected, _ = busy_loop(elsewhere(config))
    calls, real = [], getattr(Rank, method)

    def fatal(*arguments):
        calls.append(real(*arguments))
        if len(calls) == call:
            raise WorkerLost("gone", set())
        return calls[-1]

    fatal.__name__ = method
    monkeypatch.setattr(Rank, method, fatal)
    result, numbers = busy_loop(config)
    assert numbers == [1, 2, 3, 4] and [event["event"] for event in rows(result, "events")] == ["restart", "resume"]
    assert_identical(result, expected)


def test_early_stopping(config):
    result = example("early_stopping")(config, ["optimizer.lr=0", "eval.every=1"], patience=2)
    assert [line["step"] for line in result.evals] == [0, 1, 2] and len(result.metrics) == 2


@pytest.mark.slow
def test_a_curriculum_outgrows_the_datas_prompts_and_resumes(config, monkeypatch):
    expected = example("curriculum")(elsewhere(config), mastered=0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        after_steps(patch, lambda step: step == 2 and os.kill(os.getpid(), signal.SIGTERM))
        example("curriculum")(config, mastered=0)
    assert_identical(example("curriculum")(config, mastered=0), expected)
    assert int(rows(expected, "samples")[-1]["answer"]) > 2000


def test_second_chances_are_new_samples(config):
    result = example("second_chance")(config | {"rewards": [lambda completion: 0]}, ["steps=1"])
    samples = rows(result, "samples")
    assert len({tuple(sample["completion_ids"]) for sample in samples}) == len(samples) == 2 * 4 * 3


def test_steps_that_do_not_learn_leave_the_weights_alone(config):
    with treadle.Run(config, ["steps=2", "checkpoint.keep=0"]) as run:
        for step in run.steps():
            groups = step.sample() if step.number == 1 else []
            step.learn(groups[:0])
    assert [line["completion_tokens"] > 0 for line in run.metrics] == [True, False]
    torch.testing.assert_close(weights(f"{config['output_dir']}/model"), weights(config["model"]), atol=0, rtol=0)


def test_misuse_is_named_and_spoils_nothing(config):
    with treadle.Run(config, ["data.max_prompt_tokens=30"]) as run:
        steps = run.steps()
        first = next(steps)
        for given, problem in [
            ("Why?", "a list of rows"),
            (["Why?", 7], "step.sample:2: a row is a dict"),
            ([{"colour": "red"}], "step.sample:1: .*colour"),
            (["x" * 40], "step.sample:1: .* over data.max_prompt_tokens"),
        ]:
            with pytest.raises(treadle.InputError, match=problem):
                first.sample(given)
        with pytest.raises(treadle.InputError, match="list of groups"):
            first.learn([first.sample()])
        second = next(steps)
        with pytest.raises(treadle.RunError, match="Step 1 is over"):
            first.sample()
        second.state["pair"] = (1, 2)
        with pytest.raises(treadle.InputError, match=r"step.state .* \(1, 2\), a tuple"):
            next(steps)


class Imitate(treadle.BaseAlgorithm):
    def roles(self):
        return ["train", "reference"]

    def step(self, groups, models, step):
        turns = tuple(group.episodes[0].turns[0] for group in groups)
        before = models.reference.score(turns).logprob
        batch = treadle.Batch(turns, {"weight": before * 0 + 1})
        update = models.learner.update(batch, lambda scores, _: -scores.logprob, step)
        return treadle.Outcome([[None]] * len(groups), {"gain": float((update.scores.logprob - before).mean())})


def test_only_the_roles_that_an_algorithm_lists_start(config):
    Path(config["data"]["train"]).write_text('{"question": "Why?", "output": "Because."}\n')
    config["algorithm"] = f"{__file__}:Imitate"
    with pytest.raises(treadle.InputError, match="has the role `idle`, but"):
        treadle.train(config, ["scorers.idle={}"])
    with treadle.Run(config) as run:
        assert run._training.roles.engine is None
        gains = [line["gain"] for line in run.train().metrics]
    assert gains[0] == 0 and gains == sorted(gains) and gains[-1] > 0.1


class Counting(treadle.Algorithm):
    """Its state starts empty, and is empty again after each second step."""

    def __init__(self, config):
        super().__init__(config)
        self.seen = {}

    def step(self, groups, models, step):
        self.seen = {"count": self.seen.get("count", 0) + 1} if step % 2 else {}
        outcome = super().step(groups, models, step)
        return replace(outcome, metrics={**outcome.metrics, "count": self.seen.get("count", 0)})

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def lose_a_worker(monkeypatch, at):
    calls, real = [], Rank.update

    def update(*arguments):
        calls.append(None)
        if len(calls) == at:
            raise WorkerLost("gone", set())
        return real(*arguments)

    monkeypatch.setattr(Rank, "update", update)


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.slow
def test_an_empty_state_is_restored_too(config, at, monkeypatch):
    lose_a_worker(monkeypatch, at)
    result = treadle.train(config | {"algorithm": f"{__file__}:Counting"}, ["checkpoint.every=2"])
    assert [line["count"] for line in result.metrics] == [1, 0, 1, 0]


def test_a_replay_learns_from_the_groups_that_the_body_chose(config, monkeypatch):
    lose_a_worker(monkeypatch, 1)
    with treadle.Run(config | {"rewards": [lambda: os.urandom(4).hex().count("a") + os.times().elapsed]}) as run:
        step = next(run.steps())
        chosen = step.sample()[:1]
        step.learn(chosen)
    kept = rows(treadle.Result(Path(config["output_dir"]), None, [], []), "samples")
    assert [sample["reward"] for sample in kept] == [episode.reward for episode in chosen[0].episodes]


@pytest.mark.parametrize(("reuses", "correction"), [(False, "auto"), (True, "auto"), (True, "truncate")])
def test_groups_that_are_used_again_get_a_note_unless_they_are_weighed(config, reuses, correction, caplog):
    with treadle.Run(config, ["steps=2", "checkpoint.keep=0", f"algorithm.correction={correction}"]) as run:
        for step in run.steps():
            step.learn(groups := step.sample())
            step.learn(groups if reuses else step.sample())
    assert ("treats them as on-policy" in caplog.text) == (reuses and correction == "auto")


def test_the_step_after_one_that_did_not_learn_measures_the_gap(config):
    with treadle.Run(config, ["steps=2", "checkpoint.keep=0"]) as run:
        for step in run.steps():
            step.learn(step.sample() if step.number == 2 else [])
    assert run.metrics[1]["logprob_gap"] < 1e-4
