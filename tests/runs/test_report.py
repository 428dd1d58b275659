"""The report, in a real browser, and the optional loggers."""

import json
import shutil
import sys
from unittest.mock import Mock

import pytest
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle
from tests import tiny
from tests.tiny_vision import picture, saved
from treadle import InputError
from treadle.images import data_url
from treadle.runs import report
from treadle.runs.recorder import Wandb
from treadle.runs.report import write_report

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'><!--"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_two_runs_in_a_browser(resumable, tmp_path):
    first = treadle.train(resumable, ["steps=2"]).output_dir
    treadle.train(resumable)
    second = shutil.copytree(first, tmp_path / "<b>other")
    turns = [{"prompt": "ask ", "completion": HOSTILE}, {"prompt": f"ask {HOSTILE} tool said 7 ", "completion": "done"}]
    with (second / "samples.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5, "group": 9, "reward": 1, "answer": HOSTILE, "turns": turns}) + '\n{"step": 6')
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page, problems, requests = playwright.chromium.launch(executable_path=BROWSER, args=flags).new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := write_report([first, second], first).as_uri())
        reward = page.locator(".chart").first
        assert [len(line.get_attribute("points").split()) for line in reward.locator("polyline").all()] == [4, 4]
        assert "<b>other" in reward.inner_text() and reward.locator(".restart").count() == 2
        assert {"Held-out reward", "Entropy", "Completion length, in tokens"} <= set(
            page.locator("h3").all_inner_texts()
        )
        assert "rollout" in page.inner_text("#phases") and "Resuming after step 2" in page.inner_text("#events")
        held_out = tiny.read_rows(first / "eval_samples.jsonl")
        shown = page.locator("#pairs tr").nth(1).locator("mark").all_text_contents()
        assert shown == [held_out[0]["completion"], held_out[-4]["completion"], held_out[-4]["completion"]]
        assert page.locator(".group").count() == 17
        page.fill("input", "TOOL said")
        assert (
            page.locator(".group").count() == 1 and page.text_content(".episode .text") == f"{HOSTILE} tool said 7 done"
        )
        assert page.evaluate("window.hacked") is None and page.locator("img, b").count() == 0
    assert (problems, requests) == ([], [address])


def test_a_long_run_is_thinned_and_keeps_both_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_CHARACTERS", 1000)
    (tmp_path / "run.json").write_text('{"format": 1}')
    tiny.write_rows(tmp_path / "samples.jsonl", [{"step": n, "completion": "x" * 60} for n in range(1, 101)])
    run = report.read_run(tmp_path)
    assert [it["step"] for it in run["episodes"]] == [*range(1, 100, run["every"]), 100] and run["every"] == 16
    with pytest.raises(InputError, match="is not a run's folder"):
        write_report([tmp_path / "absent"], tmp_path)


@pytest.mark.slow
def test_tensorboard_and_wandb_get_each_step_across_a_resume(resumable, monkeypatch, tmp_path, caplog):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    resumable["log"]["to"] = ["tensorboard", "wandb"]
    treadle.train(resumable, ["steps=2"])
    result = treadle.train(resumable)
    events = EventAccumulator(str(result.output_dir / "tensorboard")).Reload()
    assert [it.value for it in events.Scalars("reward")] == pytest.approx([line["reward"] for line in result.metrics])
    assert [it.step for it in events.Scalars("eval/eval/reward")] == [0, 2, 4]
    files = list(result.output_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1 and all(b"logprob_gap" in file.read_bytes() for file in files)
    assert "failed" not in caplog.text
    import wandb

    wandb.teardown()


@pytest.mark.parametrize("variables", [{}, {"WANDB_NAME": "mine", "WANDB_DIR": "elsewhere"}])
def test_wandbs_own_variables_name_and_place_its_run(tmp_path, monkeypatch, variables):
    wandb = Mock(**{"init.return_value.id": "abc"})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for name in ("WANDB_NAME", "WANDB_DIR"):
        monkeypatch.setenv(name, variables.get(name, ""))
    Wandb(tmp_path, {}, 0)
    given = wandb.init.call_args.kwargs
    assert [given["name"], given["dir"]] == (list(variables.values()) or [tmp_path.name, tmp_path])


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_thumbnails(config, model_of, tmp_path):
    rows = [{"question": "Why?", "image": data_url(saved(picture(seed)))} for seed in range(2)]
    data = dict.fromkeys(("train", "eval"), tiny.write_rows(tmp_path / "pictures.jsonl", rows))
    run = treadle.train(config | {"model": model_of("gemma3"), "data": data, "steps": 1}).output_dir
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=flags).new_page()
        page.goto(write_report([run], run).as_uri())
        for place, count in (("#pairs img", 2), (".group img", 3)):
            assert page.locator(place).evaluate_all("(all) => all.map((it) => it.naturalWidth)") == [12] * count
