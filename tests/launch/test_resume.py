"""Running the same thing again, against a run that was never broken."""

import errno
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests import tiny
from tests.conftest import ROOT
from tests.launch.test_train import rows, untimed, weights
from treadle.checkpoint.store import CheckpointStore
from treadle.engines.builtin import sampler
from treadle.launch import assembly, training
from treadle.launch.export import export
from treadle.rollout.collector import Collector
from treadle.rollout.steps import Rollout
from treadle.runs.logs import Logs
from treadle.runs.recorder import Recorder


@pytest.fixture
def config(resumable):
    return resumable


def unbroken(config, *overrides):
    return treadle.train(
        config | {"output_dir": f"{config['output_dir']}-unbroken"}, [*overrides, "checkpoint={keep: 0}"]
    )


def assert_identical(ours, theirs):
    torch.testing.assert_close(weights(ours.model_dir), weights(theirs.model_dir), atol=0, rtol=0)
    assert untimed(ours) == untimed(theirs)
    for log in ("samples", "eval", "eval_samples"):
        assert rows(ours, log) == rows(theirs, log)


def after_steps(monkeypatch, act):
    record = Recorder.step
    monkeypatch.setattr(Recorder, "step", lambda self, step, *rest: (record(self, step, *rest), act(step)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options",
    [
        ["optimizer.schedule=cosine", "algorithm.kl=0.1", "batch.updates=2", "eval.every=2"],
        pytest.param(["precision=bf16"], marks=pytest.mark.slow),
    ],
    ids=["fp32", "bf16"],
)
def test_stopping_after_each_step_in_turn_changes_no_bit(config, options, monkeypatch):
    handler, expected = signal.getsignal(signal.SIGINT), unbroken(config, *options)
    after_steps(monkeypatch, lambda step: os.kill(os.getpid(), signal.SIGTERM if step % 2 else signal.SIGINT))
    for step in (1, 2, 3, 4):
        with pytest.raises(SystemExit if step % 2 else KeyboardInterrupt):
            treadle.train(config, options)
        assert CheckpointStore(Path(config["output_dir"])).steps()[-1] == step
    assert_identical(result := treadle.train(config, options), expected)
    assert [(e["step"], e["event"]) for e in rows(result, "events")] == [
        (step, event) for step in (1, 2, 3, 4) for event in ("preempted", "resume")
    ]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_run_that_speculates_has_the_same_samples_and_resumes_bit_for_bit(config, monkeypatch):
    options = ["steps=2", "eval.every=1", "sampling.max_tokens=16", "sampling.top_k=2"]
    accept, extra = sampler.accepted, []

    def counted(samples, *drawn):
        extra.append(len((result := accept(samples, *drawn)).tokens) - len(samples))
        return result

    monkeypatch.setattr(sampler, "accepted", counted)
    treadle.train(config, [*options, "steps=1"])
    resumed = treadle.train(config, options)
    assert sum(extra) > 0
    assert_identical(resumed, unbroken(config, *options))
    plain = unbroken(config | {"output_dir": f"{config['output_dir']}-plain"}, *options, "rollout.speculate=false")
    on, off = ([row["completion_ids"] for row in rows(run, "samples")] for run in (resumed, plain))
    assert on == off


def test_a_crash_loses_only_the_steps_since_the_last_checkpoint_and_logs_each_once(config, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 3))
        treadle.train(config, ["checkpoint.every=2"])
    with Path(config["output_dir"], "samples.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert_identical(treadle.train(config), unbroken(config))


def test_prompts_that_were_sampled_ahead_are_trained_once_after_a_resume(config, monkeypatch):
    """Staleness needs Ray. So here the rollout alone is told of it, and samples each step as soon as it starts it."""
    start = Collector.start

    def at_once(*arguments):
        groups = start(*arguments)()
        return lambda: groups

    monkeypatch.setattr(Collector, "start", at_once)
    monkeypatch.setattr(assembly, "Rollout", lambda *arguments: replace(Rollout(*arguments), staleness=2))
    options = ["steps=6", "checkpoint.every=2"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 3))
        treadle.train(config, options)
    result = treadle.train(config, options)
    assert [sample["group"] for sample in rows(result, "samples")[::4]] == list(range(12))
    assert [line["staleness"] for line in result.metrics] == [0, 1, 0, 1, 2, 2]


@pytest.mark.slow
def test_a_finished_run_says_so_and_can_be_extended_and_exported(config, tmp_path, monkeypatch, capsys):
    config["eval"] = {"every": 2}
    short = treadle.train(config, ["steps=2"])
    before, early = contents(short.output_dir), weights(short.model_dir)
    with monkeypatch.context() as patch:
        patch.setattr(training, "start_roles", None)
        assert treadle.train(config, ["steps=2"]) == short and "has already finished its 2" in capsys.readouterr().err
        with pytest.raises(treadle.InputError, match=r"steps is 1, but .* has already trained for 2"):
            treadle.train(config, ["steps=1"])
    assert contents(short.output_dir) == before
    assert_identical(longer := treadle.train(config), unbroken(config))

    assert export(longer.output_dir, None, tmp_path / "last") == 4 and export(longer.output_dir, 2, tmp_path / "early")
    torch.testing.assert_close(weights(tmp_path / "last"), weights(longer.model_dir), atol=0, rtol=0)
    torch.testing.assert_close(weights(tmp_path / "early"), early, atol=0, rtol=0)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "last")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for run, step, to, message in [
        (longer.output_dir, 3, "new", "no checkpoint of step 3. It has: 2, 4"),
        (longer.output_dir, 2, "last", "already exists"),
        (tmp_path, None, "new", "holds no checkpoints"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            export(run, step, tmp_path / to)


def test_a_change_of_meaning_is_named_and_needs_the_flag(config, tmp_path):
    folder = treadle.train(config, ["steps=1"]).output_dir
    before, data = contents(folder), Path(config["data"]["train"])
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.read_rows(data)[::-1])
    for override, message in [
        ("optimizer.lr=0.5", "optimizer.lr was 0.01 and is 0.5"),
        ("rewards.0.weight=2", "rewards.0.weight was 1.0 and is 2.0"),
        (f"data.train={other}", "the rows of .*other.jsonl"),
    ]:
        with pytest.raises(treadle.InputError, match=f"(?s){message}.*--allow-changes"):
            treadle.train(config, [override])
    assert contents(folder) == before

    (moved := tmp_path / "moved.jsonl").write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"\n", b"\r\n"))
    harmless = [f"data.train={moved}", "train.micro_batch_tokens=9", "rewards.0.workers=1", "log.samples=1"]
    assert len(treadle.train(config, ["steps=1", *harmless]).metrics) == 1
    result = treadle.train(config, ["steps=2", "optimizer.lr=0.5", "batch.prompts=3", "checkpoint.allow_changes=true"])
    assert [line["lr"] for line in result.metrics] == [0.01, 0.5]
    assert sorted({sample["group"] for sample in rows(result, "samples")}) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_the_best_checkpoint_outlives_newer_ones(config, monkeypatch):
    monkeypatch.setattr(Logs, "held_out", lambda _: {0: 9, 1: 1, 2: 5, 3: 2, 4: 3})
    result = treadle.train(config, ["eval.every=1", "checkpoint={keep: 1, best: true}"])
    assert CheckpointStore(result.output_dir).steps() == [2, 4]
    monkeypatch.undo()
    assert Logs(result.output_dir).held_out() == {line["step"]: line["reward"] for line in result.evals}


def test_a_finished_run_without_checkpoints_is_not_started_over(config):
    config["checkpoint"] = {"keep": 0}
    treadle.train(config, ["steps=1"])
    with pytest.raises(treadle.InputError, match="no checkpoint to go on from"):
        treadle.train(config)


def test_lines_that_a_full_disk_refuses_are_written_later(tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    (logs := Logs(tmp_path)).begin(0, ())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        logs.append("metrics", [{"step": 1}])
        with pytest.raises(OSError, match="No space"):
            logs.sync()
    logs.append("metrics", [{"step": 2}])
    assert logs.read("metrics") == [{"step": 1}, {"step": 2}] and "No space left" in caplog.text


def test_a_run_of_format_1_exports_and_resumes(tmp_path, monkeypatch):
    """The fixture is never made again. Its `after` holds what the next step gave when it was made."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    export(Path("run"), None, Path("exported"))
    torch.testing.assert_close(weights("exported"), weights("run/model"), atol=0, rtol=0)
    result = treadle.train("config.yaml", ["steps=3"])
    assert [line["step"] for line in result.metrics] == [1, 2, 3]
    torch.testing.assert_close(weights(result.model_dir), weights("after"), atol=1e-5, rtol=0)

    Path("run/run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(treadle.InputError, match="has format 2"):
        treadle.train("config.yaml")


def test_a_folder_without_locks_works(config, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    result = treadle.train(config, ["steps=1"])
    assert len(result.metrics) == 1 and not list(result.output_dir.glob(".*"))
