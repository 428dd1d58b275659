"""The guard. A reward that knows the step plants the collapse, so a random model will do."""

import pytest
import torch
from safetensors.torch import load_file

import treadle
from tests import tiny
from treadle import InputError, RunError
from treadle.config.schema import GuardConfig
from treadle.runs.explain import explain
from treadle.runs.guard import Guard
from treadle.runs.logs import Logs


@pytest.fixture
def config(base_config, tmp_path):
    """The reward collapses at step 6. Once the guard has acted it is mended, unless there is a file `always`."""

    def reward(completions, trainer_state, mended=tmp_path / "run/guard.jsonl"):
        level = trainer_state.global_step < 5 or (mended.exists() and not (mended.parent.parent / "always").exists())
        return [level + 0.01 * sum(map(str.isascii, text)) for text in completions]

    changes = {"steps": 9, "batch": {"prompts": 2, "samples": 2}, "checkpoint": {"every": 2, "keep": 1}}
    return base_config | changes | {"rewards": [{"name": reward, "workers": 1}], "guard": {"action": "rewind"}}


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_rewind_goes_on_from_before_the_trouble_at_a_lower_rate(config):
    seen = []
    with treadle.Run(config) as run:
        for step in run.steps():
            step.state["count"] = step.state.get("count", 0) + 1
            seen.append((step.number, step.state["count"]))
            step.learn(step.sample())
        result = run.finish()
    assert seen == [(n, n) for n in (*range(1, 8), *range(3, 10))]  # Step 2's is the oldest, which retention kept.
    assert [line["lr"] for line in result.metrics] == pytest.approx([1e-3] * 2 + [2.5e-4] * 7)
    (first, *_), verdict = explain(result.output_dir / "abandoned/1")["findings"], explain(result.output_dir)
    assert (first["kind"], first["step"]) == ("reward_collapse", 6) and verdict["findings"] == []
    assert [(it["step"], it["action"], it["to"]) for it in verdict["guard"]] == [(7, "rewind", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("dies", ["before the decision is recorded", "after it"])
def test_a_resume_repeats_the_decision(config, tmp_path, monkeypatch, dies):
    unbroken = treadle.train(config).output_dir.rename(tmp_path / "unbroken")
    record = Guard.record

    def dying(guard, decision):
        if dies == "after it":
            record(guard, decision)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Guard, "record", dying)
        treadle.train(config)
    result = treadle.train(config)
    assert tiny.read_rows(result.output_dir / "guard.jsonl") == tiny.read_rows(unbroken / "guard.jsonl")
    torch.testing.assert_close(weights(result.model_dir), weights(unbroken / "model"), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_after_its_rewinds_it_stops_with_the_last_good_model_and_stays_stopped(config, tmp_path, remote):
    (tmp_path / "always").touch()
    good = treadle.train(config | {"steps": 2, "output_dir": tmp_path / "good"})
    config["guard"]["rewinds"] = 1
    config["checkpoint"] |= {"to": f"file://{tmp_path}/bucket"} if remote else {}
    for _ in range(2):
        result = treadle.train(config)
        assert [it["action"] for it in tiny.read_rows(result.output_dir / "guard.jsonl")] == ["rewind", "stop"]
        assert len(result.metrics) == 2 and explain(result.output_dir)["findings"][0]["kind"] == "reward_collapse"
        torch.testing.assert_close(weights(result.model_dir), weights(good.model_dir), atol=0, rtol=0)
    assert len(treadle.train(config, ["guard.action=warn"]).metrics) == 9
    assert "trouble" in [it["event"] for it in tiny.read_rows(result.output_dir / "events.jsonl")]


@pytest.mark.slow
def test_with_no_checkpoint_yet_it_goes_back_to_the_start(config, tmp_path):
    result = treadle.train(config, ["checkpoint.every=50", "guard.action=stop"])
    start = tiny.stock(config["model"]).state_dict()
    assert result.metrics == [] and all(torch.equal(it, start[name]) for name, it in weights(result.model_dir).items())


@pytest.mark.slow
def test_on_ray(config, cluster):
    result = treadle.train(config, ["runtime=ray", "ray.device=cpu"])
    assert [line["lr"] for line in result.metrics] == pytest.approx([1e-3] * 2 + [2.5e-4] * 7)


@pytest.fixture
def overflowing(base_config):
    """Steps 1 and 2 are sound. The rate of step 3 then makes the logits overflow."""
    config = base_config | {"batch": {"prompts": 2, "samples": 4}, "checkpoint": {"every": 1, "allow_changes": True}}
    treadle.train(config, ["steps=2"])
    return config | {"steps": 5, "optimizer": {"lr": 1e39}, "guard": {"action": "rewind"}}


def assert_rewound_once(result):
    (decision,) = tiny.read_rows(result.output_dir / "guard.jsonl")
    assert (decision["trouble"]["kind"], decision["trouble"]["step"], decision["to"]) == ("overflow", 4, 2)
    assert [line["lr"] for line in result.metrics] == pytest.approx([1e-3] * 5)


@pytest.mark.slow
def test_logits_that_overflow_are_rewound(overflowing):
    assert_rewound_once(treadle.train(overflowing))


@pytest.mark.slow
def test_logits_that_overflow_on_ray(overflowing, cluster):
    assert_rewound_once(treadle.train(overflowing, ["runtime=ray", "ray.device=cpu"]))


@pytest.mark.slow
def test_a_run_that_has_overflowed_resumes_under_a_guard_and_a_users_loop_ends_first(overflowing):
    overflowing["data"]["eval"] = overflowing["data"]["train"]
    overflowing["eval"] = {"every": 1}
    with pytest.raises(RunError, match="logits are not finite"):
        treadle.train(overflowing, ["guard.action=warn"])
    with pytest.raises(RunError, match="The same command carries on"), treadle.Run(overflowing) as run:
        for step in run.steps():
            step.learn(step.sample())
    assert_rewound_once(treadle.train(overflowing))


@pytest.mark.parametrize("every", [1, 5, 50])
def test_retention_always_has_a_checkpoint_from_before_a_slow_decline(tmp_path, every):
    guard, stored = Guard(GuardConfig(action="rewind"), Logs(tmp_path), {}), []
    for step in range(1, 301):
        guard.add({"step": step, "reward": 1 - max(step - 200, 0) / 200})
        if step % every == 0:
            stored = sorted({step, *guard.retained([*stored, step])} - {0})
        assert len(stored) <= 3
    assert 150 <= stored[0] <= 230


def test_it_needs_checkpoints(config):
    with pytest.raises(InputError, match=r"needs checkpoint\.keep"):
        treadle.train(config, ["checkpoint.keep=0"])


@pytest.mark.slow
def test_it_goes_back_to_before_a_jump_of_the_rate_and_to_the_old_rate(config):
    config["checkpoint"] = {"every": 1, "keep": 9, "allow_changes": True}
    treadle.train(config, ["steps=3", "optimizer.lr=1e-5"])
    result = treadle.train(config)
    assert tiny.read_rows(result.output_dir / "guard.jsonl")[0]["to"] == 3
    assert [line["lr"] for line in result.metrics] == pytest.approx([1e-5] * 9)
