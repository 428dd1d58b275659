"""The code blocks of the docs, with a tiny model in the place of each real one."""

import contextlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer.main
import yaml

import treadle
from tests import tiny
from tests.config.test_swift import GRPO
from tests.test_docs import PAGES
from treadle.cli import app
from treadle.config import load_config

MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\w+-Instruct")
LEAST = {"model": "a/b", "data": {"train": "train.jsonl"}, "rewards": ["math"]}
NEEDS_MORE = re.compile(r"ray\.address|^serve|rollout\.python")  # A cluster, a port for good, or an engine.
QUICK_PAGES = ("README", "data", "failures", "gateway", "launching", "migrating", "planning", "rewards")


def blocks(language, page=None):
    pages = [it for it in PAGES if page in (None, it.name)]
    return [code for it in pages for code in re.findall(rf"^```{language}\n(.*?)^```", it.read_text(), re.S | re.M)]


def commands(page):
    """The words after `treadle`, in each line that has it."""
    text = "".join(blocks("sh", page)).replace("\\\n", "")
    lines = re.findall(r"^(?:\.venv/bin/|exec )?treadle ([^>&\n]*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def shrunk(model_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: MODEL.sub(str(model_of("llama")), text)


def call(words):
    assert typer.main.get_command(app).main(words, standalone_mode=False) in (None, 0)


@pytest.mark.parametrize("block", [it for it in blocks("yaml") if "apiVersion" not in it], ids=lambda it: it[:20])
def test_yaml_is_a_valid_config(block):
    assert load_config(LEAST | yaml.safe_load(block)).model


@pytest.mark.parametrize("page", [it.name for it in PAGES if blocks("sh", it.name)])
def test_the_shell_can_parse_each_block_and_its_targets_exist(page):
    for block in blocks("sh", page):
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)
        for words in re.findall(r"^make ([\w-]+(?: [A-Z_]+=[\w.]+)*)", block, re.M):
            subprocess.run(["make", "--dry-run", *words.split()], cwd=PAGES[0].parent, check=True, capture_output=True)


@pytest.mark.slow
def test_getting_started(shrunk, capsys):
    init, *others = commands("getting-started.md")
    call(init)
    with contextlib.chdir(init[1]):
        one_word, script = blocks("python", "getting-started.md")
        assert one_word in Path("rewards.py").read_text()
        assert yaml.safe_load(Path("config.yaml").read_text()) == yaml.safe_load(*blocks("yaml", "getting-started.md"))
        Path("config.yaml").write_text(shrunk(Path("config.yaml").read_text()))
        for words in others:
            if not NEEDS_MORE.search(" ".join(words)):
                call(words)
        assert json.loads(Path("runs/starter/run.json").read_text())["steps"] == 20
        assert Path("runs/starter/report.html").exists()
        exec(shrunk(script), {})
        assert "runs/brief/model -" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(it.name, marks=[pytest.mark.slow] * (it.stem not in QUICK_PAGES))
        for it in PAGES
        if commands(it.name) and it.name != "getting-started.md"
    ],
)
def test_commands(page, shrunk, monkeypatch):
    """In the starter project, as getting started leaves it, but with runs of one step."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    call(["init"])
    for name in ("train", "test", "a", "b", "answers"):
        rows = [{"question": f"Why {name} {'so ' * n}?", "answer": n, "completion": "1"} for n in range(4)]
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    Path("swift.yaml").write_text(GRPO)
    (text,) = blocks("yaml", page) if page == "README.md" else [Path("config.yaml").read_text()]
    small = {"steps": 1, "batch": {"prompts": 1, "samples": 2}, "sampling": {"max_tokens": 2}}
    config = yaml.safe_load(shrunk(text)) | small
    Path("config.yaml").write_text(yaml.safe_dump(config))
    for words in commands(page):
        words = [re.sub(r"^steps=\d+", "steps=2", re.sub(r"@20$", "@1", shrunk(word))) for word in words]
        words = [word.replace("s3://", f"file://{Path.cwd()}/") for word in words]
        if NEEDS_MORE.search(" ".join(words)):
            load_config(config, [word for word in words if "=" in word and "$" not in word])
        elif words == ["train", "swift.yaml"]:  # It names no real model.
            load_config("swift.yaml")
        else:
            runs = re.findall(r" (?:model=)?(runs/\w+)", " ".join(words))
            for run in (run for run in runs if not Path(run).exists()):
                treadle.train(config | {"output_dir": run})
            call(words)


def test_rows_are_understood(shrunk, capsys):
    Path("rows.jsonl").write_text(*blocks("json", "data.md"))
    call(["data", "rows.jsonl", "--json"])
    assert [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()] == ["1005", "Lima", "5"]


@pytest.mark.parametrize(
    ("page", "key", "name"),
    [
        ("rewards.md", "rewards", "close_enough"),
        ("agents.md", "agent", "run"),
        pytest.param("agents.md", "environment", "Guess", marks=pytest.mark.slow),
    ],
)
def test_a_users_functions_train(page, key, name, shrunk, base_config):
    Path("mine.py").write_text("\n".join(blocks("python", page)))
    (line,) = treadle.train(base_config | {"steps": 1, "rewards": []} | {key: f"mine.py:{name}"}).metrics
    assert 0 <= line["reward"] <= 1 and line["unscored"] == 0


@pytest.mark.slow
def test_workers_of_your_own(capsys, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for block in blocks("python", "workers.md"):
        exec(block, {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert "[21, 21]" in printed and "[2, 2]\n[None, None]" in printed


def test_your_own_loop_with_a_role_of_your_own(shrunk, base_config, capsys):
    Path("anchored.py").write_text(*blocks("python", "algorithms.md"))
    (role,) = (yaml.safe_load(shrunk(block)) for block in blocks("yaml", "algorithms.md") if "scorers" in block)
    Path("config.yaml").write_text(yaml.safe_dump(base_config | role | {"rewards": ["repetition"]}))
    exec(*blocks("python", "loop.md"), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["1", "2", "3"]


@pytest.mark.slow
def test_a_notebooks_cell(shrunk):
    exec(shrunk(*blocks("python", "stages.md")), cell := {})
    assert len(cell["result"].metrics) == 2 and cell["trained"].config.model_type == "llama"


@pytest.mark.slow
def test_a_script_that_came_from_trl(shrunk):
    exec(shrunk(*blocks("python", "migrating.md")), {})
    assert [line["reward"] <= 0 for line in tiny.read_rows(Path("runs/from-trl/metrics.jsonl"))] == [True, True]


def test_no_python_block_is_left_out():
    assert len(blocks("python")) == 12
