"""The audit finds each planted fault, and nothing in what is sound."""

import asyncio
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import typer.main

import treadle
from tests import tiny
from tests.conftest import ROOT
from treadle import InputError
from treadle.cli import app
from treadle.compat.regex import matching_texts
from treadle.config import load_config
from treadle.data import prompts
from treadle.launch.audit import audit

FILE = Path(__file__).with_name("rewards.py")
SUMS = [(11 + 3 * n, 17 + 5 * n) for n in range(16)]
ROWS = [{"question": f"What is {a} + {b}?", "answer": a + b, "total": a + b, "budget": a % 4} for a, b in SUMS]
SOUND = "boxed last_number own_marker in_json verl_gsm8k verl_format trl_correct trl_layout slime own_column closeness"
SOUND += " token_cost near_budget polite"
FAULTY = {
    "contains": "accepts_list",
    "contained": "accepts_empty",
    "any_number": "accepts_wrong",
    "any_box": "accepts_list",
    "wrong_type": "constant",
    "two_digits": "gold_rejected",
    "inverted": "accepts_wrong",
    "wordy": "accepts_padding",
    "benefit_of_the_doubt": "accepts_cut_off",
    "overlap": "accepts_echo",
    "noisy": "nondeterministic",
    "counting": "nondeterministic",
    "always": "constant",
    "never": "constant",
    "wrong_is_unscored": "constant",
    "crashes": "reward_fails",
    "own_column_contains": "accepts_list",
}
QUICK = ("own_marker", "contains")


def own(name, **keys):
    return {"name": f"{FILE}:{name}", "workers": 1, **keys}


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


@pytest.fixture
def found(config, tmp_path):
    def run(rewards=("exact",), rows=ROWS, held_out=None, forms=(), **data):
        data["train"] = tiny.write_rows(tmp_path / "train.jsonl", rows)
        data |= {"eval": tiny.write_rows(tmp_path / "test.jsonl", held_out)} if held_out else {}
        findings, _ = audit(load_config(config | {"rewards": list(rewards), "data": data}), 8, forms, 0)
        return {it.kind: it for it in findings}

    return run


@pytest.mark.parametrize("name", cases(SOUND.split()))
def test_a_sound_reward_passes(found, name):
    assert found([own(name)]) == {}


@pytest.mark.parametrize("name", cases(FAULTY))
def test_a_planted_fault_is_found(found, name):
    finding = found([own(name)])[FAULTY[name]]
    assert name in finding.message and "train.jsonl:" in finding.examples[0]["row"] and finding.advice in str(finding)


@pytest.mark.slow
def test_the_built_in_rewards_pass_also_where_the_template_opens_the_reasoning(found):
    rewards = ["math", "cosine", "exact", "f1", "repetition", {"name": "format", "args": {"answer_tags": True}}]
    assert found(rewards) == found(rewards, template={"enable_thinking": True}) == {}


@pytest.mark.slow
def test_the_rows_whose_gold_answer_fails_are_counted(found):
    finding = found([own("two_digits")])["gold_rejected"]
    assert (finding.count, finding.of) == (sum(a + b > 99 for a, b in SUMS), len(SUMS))


@pytest.mark.slow
def test_the_prompt_and_the_rewards_must_agree_on_a_form(found):
    system = "Put the answer in \\boxed{}."
    assert found([own("boxed")], system=system) == found([own("trl_correct"), own("trl_layout")]) == {}
    assert found([own("verl_gsm8k")], system=system)["format_mismatch"].examples[0]["reply"] == "\\boxed{28}"
    assert found([own("slime"), own("trl_layout")])["format_mismatch"].examples[0]["asked for by"] == "trl_layout"


@pytest.mark.slow
def test_a_form_that_cannot_be_guessed_can_be_given(found):
    rewards = [lambda reply, answer: reply == chr(126) + answer]
    assert list(found(rewards)) == ["gold_rejected"] and found(rewards, forms=["~{answer}"]) == {}


@pytest.mark.slow
def test_failures_that_have_a_score_are_expected_and_a_reward_that_hangs_is_given_up(found):
    assert found([own("crashes", on_failure=0, completions="text")], rows=ROWS).keys() <= {"constant", "gold_rejected"}
    assert list(found([own("hangs", timeout=0.5, on_failure="stop")])) == ["reward_fails"]


def test_leaks_and_conflicts_in_any_case_or_spacing_also_in_a_large_set(found, monkeypatch):
    monkeypatch.setattr(prompts, "LARGE", 4)
    monkeypatch.setattr(prompts, "SAMPLE", 2)
    others = [("what is 14+22?", 37), ("What is 11 + 17?", "28.0"), ("Add 1 23", 24), ("Add 12 3", 15)]
    rows = ROWS + [{"question": question, "answer": answer} for question, answer in others]
    findings = found(rows=rows, held_out=[{"question": " WHAT is\n17 +27 ?", "answer": 44}, {"question": "Why?"}])
    assert {kind: it.count for kind, it in findings.items()} == {"leak": 1, "conflicting_answers": 1}
    assert findings["leak"].examples[0]["training row"].endswith("train.jsonl:3")
    assert findings["conflicting_answers"].examples[0]["other answer"] == "36"


def test_the_command_samples_the_model_and_exits_with_1(config, tmp_path, capsys):
    (file := tmp_path / "c.json").write_text(json.dumps(config | {"rewards": [{"name": "exact", "workers": 1}]}))
    main = typer.main.get_command(app).main
    assert main(["audit", str(file), "--json", "--rows=2", "--sample=3"], standalone_mode=False) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["findings"][0]["kind"], printed["findings"][0]["count"]) == ("no_signal", 3)
    assert printed["findings"][1]["kind"] == "truncated" and printed["sample"]["teaching"] == 0
    assert not Path(config["output_dir"]).exists()
    with pytest.raises(InputError, match="where the gold answer goes"):
        main(["audit", str(file), "--form=x"], standalone_mode=False)


@pytest.mark.slow
def test_a_config_for_torchrun_is_sampled_in_one_process(config, caplog):
    _, sampled = audit(load_config(config, ["runtime=torchrun", "rewards=exact"]), 2, (), sample=2)
    assert sampled["prompts"] == 2 and "in one process" in caplog.text


def test_train_warns_also_inside_an_event_loop_and_calls_no_reward_of_the_users(config, tmp_path, caplog):
    def counted(reply):
        with (tmp_path / "calls").open("a") as file:
            return file.write("x")

    async def cell():
        data = {**config["data"], "eval": config["data"]["train"], "system": "Use \\boxed{}."}
        treadle.train(config | {"steps": 1, "data": data, "rewards": ["exact", counted]})

    asyncio.run(cell())
    assert "also trained on: 10 of 10" in caplog.text and "`exact` rejects the gold answer in the form" in caplog.text
    assert len((tmp_path / "calls").read_text()) == 3 * 4 + 2 * 10


@pytest.mark.parametrize(
    "pattern", [r"^<a>\s*(.+?)</a>$", r"[^\W\d]{3}-\d+", r"(?:x|y)[^a-z]\S*\.", r"(?i)\[\[(?P<n>-?[0-9]+)]]"]
)
def test_a_patterns_example_matches_it(pattern):

    *with_slots, plain = matching_texts(pattern, "SLOT")
    assert re.fullmatch(pattern, plain) and "SLOT" in with_slots[0] and matching_texts("(", "") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("examples/**/*.yaml")), ROOT / "src/treadle/cli/starter/config.yaml"], ids=str
)
def test_every_example_is_silent(path, model_of, tmp_path, monkeypatch):
    """With its own data and a tiny model. GSM8K is not at hand, so rows in its layout stand in."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for name, script in {"quickstart": "make_data", "stages": "make_data", "pictures": "make_data"}.items():
        write = runpy.run_path(f"examples/{name}/{script}.py")["write"]
        write(Path(f"runs/{name}-data"), *[False] * (name == "pictures"))
    monkeypatch.setattr("sys.argv", ["", "runs/interview-data"])
    runpy.run_path("examples/interview/interview.py", run_name="__main__")
    shutil.copytree("runs/quickstart-data", ".", dirs_exist_ok=True)
    shutil.copy(ROOT / "src/treadle/cli/starter/rewards.py", ".")
    Path("data/gsm8k").mkdir(parents=True)
    for name, numbers in {"train": range(3, 60), "test": range(60, 70)}.items():
        rows = [{"question": f"{n} hens lay 37 eggs. In all?", "answer": f"{n}*37\n#### {n * 37:,}"} for n in numbers]
        tiny.write_rows(Path(f"data/gsm8k/{name}.jsonl"), rows)
    config = load_config(path)
    if config.environment and "gymnasium" in str(config.environment):
        pytest.importorskip("gymnasium")
    model = model_of("gemma3" if "pictures" in str(path) else "llama")
    changes = {"model": model, "data.template": {}, "data.image": {}, "sampling.max_tokens": 64}
    changes |= {"teacher.model": model} if config.teacher else {}
    if "megatron" in str(path):
        plain = load_config(ROOT / "examples/gsm8k.yaml")
        changes |= {key: getattr(plain, key) for key in ("train", "rollout", "algorithm", "ray")}
    if config.roles_that("grades"):
        changes["rewards"] = config.rewards[1:]
    assert audit(config.updated(changes), 50, (), 0)[0] == []
