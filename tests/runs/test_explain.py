"""The detectors on written curves, what a step records for them, and the report's verdict. Real runs, healthy and
wrecked, are in benchmarks/explain.py."""

import json
import math
import random

import pytest
import typer.main
from playwright.sync_api import sync_playwright

import treadle
from tests import tiny
from tests.runs.test_report import BROWSER, HOSTILE
from treadle.cli import app
from treadle.runs.explain import explain
from treadle.runs.report import write_report
from treadle.runs.signals import repetition


def healthy(step, rng, prompts=8):
    """It learns the task, and with that loses its entropy and its signal."""
    chance = 1 - 0.7 * math.exp(-step / 8)
    reward = sum(rng.random() < chance for _ in range(prompts)) / prompts
    line = {"reward": reward, "reward_error": math.sqrt(reward * (1 - reward) / (prompts - 1)), "reward_min": 0}
    line |= {"reward_max": 1, "entropy": 2 * (1 - chance), "flat_groups": float(reward == 1), "lr": 1e-6}
    return line | {"step": step, "length": 20 + step, "truncated": 0, "repetition": 0.1, "logprob_gap": 1e-6}


def written(folder, change=lambda line: {}, seed=0, steps=60, start=30):
    rng = random.Random(seed)
    lines = [healthy(step, rng) for step in range(1, steps + 1)]
    tiny.write_rows(folder / "metrics.jsonl", [it | change(it) if it["step"] >= start else it for it in lines])
    (folder / "run.json").write_text('{"format": 1}')
    return folder


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("reward_collapse", {"reward": 0, "flat_groups": 1, "entropy": 6, "length": 256, "truncated": 1}),
        ("runaway_length", {"length": 256, "truncated": 0.9}),
        ("repetition", {"repetition": 0.8, "length": 256, "truncated": 0.9}),
        ("entropy_explosion", {"entropy": 5}),
        ("logprob_gap", {"logprob_gap": 0.01}),
    ],
)
def test_the_first_finding_is_the_cause_at_its_step(tmp_path, kind, change):
    first = explain(written(tmp_path, lambda _: change))["findings"][0]
    assert (first["kind"], first["step"]) == (kind, 30) and first["evidence"] and first["advice"]


def test_a_run_that_never_learns_or_is_stuck(tmp_path):
    flat = {"reward": 0, "reward_max": 0, "flat_groups": 1, "entropy": 2}
    assert [it["kind"] for it in explain(written(tmp_path, lambda _: flat, start=1))["findings"]] == ["no_signal"]
    taught = flat | {"divergence": 1}
    assert explain(written(tmp_path, lambda _: taught, start=1))["findings"] == []
    stuck = {"reward": 0.5, "flat_groups": 1, "entropy": 0.01}
    assert explain(written(tmp_path, lambda _: stuck, start=4))["findings"][0]["kind"] == "entropy_collapse"


def test_one_reward_at_the_cost_of_another_or_of_the_held_out_score(tmp_path):
    def parts(line):
        return {"rewards/style": line["reward"], "rewards/right": 0.8 if line["step"] < 20 else 0.1}

    assert explain(written(tmp_path, parts, start=1))["findings"][0]["kind"] == "reward_hacking"
    rewards = [{"name": "style"}, {"name": "right", "weight": -1}]
    (tmp_path / "config.yaml").write_text(json.dumps({"data": {"train": "a"}, "rewards": rewards}))
    assert explain(tmp_path)["findings"] == []
    for count, found in ((10, []), (500, ["held_out_drop"])):
        scores = {0: 0.3, 20: 0.6, 60: 0.4}
        lines = [{"step": step, "set": "a", "count": count, "reward": it} for step, it in scores.items()]
        tiny.write_rows(tmp_path / "eval.jsonl", lines)
        assert [it["kind"] for it in explain(tmp_path)["findings"]] == found


def test_noise_raises_no_alarm_on_any_scale(tmp_path):
    for seed in range(6):
        scale, shift, rng = 10 ** (seed - 2), 5 * (seed % 3 - 1), random.Random(seed)

        def level(line, scale=scale, shift=shift, rng=rng):
            line = healthy(4, rng, prompts=4)
            moved = {key: scale * line[key] + shift for key in ("reward", "reward_min", "reward_max")}
            return moved | {"reward_error": scale * line["reward_error"], "flat_groups": 0.5, "entropy": 1, "length": 9}

        assert explain(written(tmp_path, seed=seed))["findings"] == []
        assert explain(written(tmp_path, level, steps=120, start=1))["findings"] == []


def test_damaged_logs_are_read_as_far_as_they_go(tmp_path):
    odd = [{"step": n, "reward": it, "entropy": it} for n, it in enumerate([None, "x", [], 1e308, 10**400, True] * 3)]
    for name in ("metrics", "eval", "samples", "influential", "guard"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", odd)
    (tmp_path / "run.json").write_text('{"format": 1}')
    assert explain(tmp_path)["findings"] == []


def test_a_step_records_the_episodes_that_pulled_hardest(config):
    result = treadle.train(config | {"steps": 1, "log": {"samples": "all"}})
    samples, top = (tiny.read_rows(result.output_dir / f"{name}.jsonl") for name in ("samples", "influential"))
    pulls = [abs(it["advantage"]) * sum(1 - math.exp(logprob) for logprob in it["logprobs"]) for it in samples]
    wanted = sorted(zip(pulls, (it["completion"] for it in samples), strict=True), reverse=True)[:3]
    assert [(it["influence"] * sum(pulls), it["completion"]) for it in top] == [
        (pytest.approx(a), b) for a, b in wanted
    ]
    assert result.metrics[0]["reward_max"] == max(it["reward"] for it in samples)
    assert (repetition("abcdefg"), repetition("aaaaaaa")) == (0, 0.75)


@pytest.fixture
def wrecked(tmp_path):
    written(tmp_path, lambda _: {"reward": 0})
    episode = {"prompt": HOSTILE, "completion": f"{HOSTILE}\x1b[2J", "reward": 1, "advantage": 2, "influence": 0.5}
    tiny.write_rows(tmp_path / "influential.jsonl", [episode | {"step": step} for step in (28, 29, 30)])
    said = {1: ("no it is", 0), 60: ("<b> surely </b> it is", 1)}
    lines = [{"step": step, "completion": text, "reward": it} for step, (text, it) in said.items() for _ in range(8)]
    tiny.write_rows(tmp_path / "samples.jsonl", lines)
    tiny.write_rows(tmp_path / "guard.jsonl", [{"step": 9, "action": "rewind", "message": HOSTILE}])
    return tmp_path


def test_the_command(wrecked, capsys):
    main = typer.main.get_command(app).main
    main(["explain", str(wrecked), "--json"], standalone_mode=False)
    verdict = json.loads(capsys.readouterr().out)
    assert [it["step"] for it in verdict["findings"][0]["episodes"]] == [29]
    assert [it["phrase"] for it in verdict["phrases"]] == ["<b> surely </b> it"]
    main(["explain", str(wrecked)], standalone_mode=False)
    printed = capsys.readouterr().out
    assert printed.startswith("1. Reward collapse from step 30.") and "\x1b" not in printed


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_the_report_opens_with_the_verdict_and_keeps_text_as_text(wrecked):
    (sound := wrecked / "sound").mkdir()
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page, problems = playwright.chromium.launch(executable_path=BROWSER, args=flags).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(write_report([wrecked, written(sound)], wrecked).as_uri())
        assert page.locator("section").first.get_attribute("id") == "verdict"
        assert page.locator(".finding strong").first.text_content() == "reward collapse from step 30"
        assert page.locator(".finding mark").first.is_visible()
        assert page.locator(".finding .text").first.text_content() == f"{HOSTILE}{HOSTILE}\x1b[2J"
        assert page.text_content(".phrases .text") == "<b> surely </b> it" and HOSTILE in page.text_content(".guard")
        assert "No trouble was found in 60 steps." in page.inner_text("#verdict")
        assert page.evaluate("window.hacked") is None and page.locator("img, b").count() == 0 and not problems
