"""Data and models as objects, against the same in files."""

import datetime
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import treadle
from tests import tiny
from tests.launch.test_references import STILL, assert_same_logits, with_adapter
from tests.launch.test_resume import assert_identical, contents
from tests.launch.test_revisions import refs  # noqa: F401
from tests.launch.test_train import again, weights
from tests.test_release import command
from treadle.config import load_config
from treadle.config.data import DataConfig
from treadle.data.memory import write_rows
from treadle.data.rows import Rows
from treadle.images import as_data_url


def read_back(table, folder):
    write_rows(table, "data.train", folder / "rows.jsonl")
    rows = Rows([str(folder / "rows.jsonl")], DataConfig())
    return [rows.read(index) for index in rows.chosen]


@pytest.mark.slow
def test_a_cell_runs_twice_and_its_run_resumes_from_the_command_line(config, tmp_path, capsys):
    rows = tiny.read_rows(Path(config["data"]["train"]))
    (file := tmp_path / "length.py").write_text("def reward(completion): return len(completion)")
    config |= {"rewards": f"{file}:reward", "log": {"samples": "all"}, "eval": {"every": 1}, "steps": 2}
    config["data"]["eval"] = config["data"]["train"]
    expected = again(config, "files")
    model, tokenizer = tiny.stock(config["model"]), tiny.make_tokenizer()
    cell = config | {"model": (model, tokenizer), "checkpoint": {}, "steps": 1}
    cell["data"] = {"train": pd.DataFrame(rows), "eval": datasets.Dataset.from_list(rows)}
    first = treadle.train(cell)
    before = contents(first.output_dir)
    tokenizer(["a", "bb"], padding=True, truncation=True, max_length=1)
    assert treadle.train(cell) == first and "already finished" in capsys.readouterr().err
    with pytest.raises(treadle.InputError, match=r"the rows of .* are not the same"):
        treadle.train(cell | {"data": {"train": rows[1:], "eval": rows}})
    assert treadle.evaluate(cell) == first.evals[:1]
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    with pytest.raises(treadle.InputError, match="model was"):
        treadle.train(cell)
    assert contents(first.output_dir) == before

    moved = first.output_dir.rename(tmp_path / "moved")
    command("train", str(moved / "config.yaml"), f"output_dir={moved}", "steps=2")
    assert_identical(treadle.train(moved / "config.yaml", [f"output_dir={moved}"]), expected)


@pytest.mark.slow
def test_a_branch_takes_its_own_copy_of_its_parents_objects(config, tmp_path):
    config |= {"model": tiny.stock(config["model"]), "data": {"train": [{"question": "Why?"}]}, "rewards": "f1"}
    config["data"]["train"][0]["answer"] = "a"
    parent = again(config, "parent", "steps=1", "checkpoint.keep=1", "train.lora={}").output_dir
    branch = treadle.train(parent / "config.yaml", [f"output_dir={tmp_path / 'b'}", "steps=2"], start_from=parent)
    shutil.rmtree(parent)
    assert len(treadle.train(branch.output_dir / "config.yaml", ["steps=3"]).metrics) == 3
    assert len(treadle.train(branch.output_dir / "config.yaml", ["steps=1"], restart=True).metrics) == 1


@pytest.mark.slow
def test_a_cell_that_loads_its_model_again_finds_its_run_finished(config, refs):  # noqa: F811
    first = treadle.train(config | {"model": tiny.stock("org/tiny")}, STILL)
    assert treadle.train(config | {"model": tiny.stock("org/tiny")}, STILL) == first


def test_a_peft_model_is_merged_and_left_as_it_was(config):
    adapted = with_adapter(tiny.stock(config["model"]))
    checked = treadle.Config(**config | {"model": adapted})
    assert_same_logits(treadle.train(checked, STILL).model_dir, adapted)
    assert len(treadle.train(checked, STILL).metrics) == 1
    assert any("lora_A" in name for name in adapted.state_dict())


def test_a_model_whose_tokenizer_is_not_known_is_refused(config):
    resized = tiny.stock(config["model"])
    fresh = AutoModelForCausalLM.from_config(type(resized.config)(**resized.config.to_dict() | {"_name_or_path": ""}))
    resized.resize_token_embeddings(300, mean_resizing=False)
    for model, problem in [(fresh, "tokenizer is not known"), (resized, "resized"), ((fresh, "gpt2"), "not a str")]:
        with pytest.raises(treadle.InputError, match=f"model: .*{problem}"):
            treadle.train(config | {"model": model})
    assert not Path(config["output_dir"]).exists()


@pytest.mark.slow
def test_a_loaded_vision_model_keeps_its_processor_and_a_teacher_can_be_loaded_too(config, model_of):
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(model_of("qwen3_vl"))
    rows = [{"question": "What?", "image": PIL.Image.new("RGB", (40, 40), "red")}]
    config |= {"data": {"train": rows}, "sampling": {"max_tokens": 2}}
    result = treadle.train(config | {"model": model, "teacher": model}, STILL)
    torch.testing.assert_close(weights(result.model_dir), weights(model_of("qwen3_vl")))


ROW = st.fixed_dictionaries(
    {"question": st.text(), "answer": st.integers(-(2**62), 2**62), "tags": st.lists(st.text(), max_size=2)}
)


@settings(max_examples=15)
@given(rows=st.lists(ROW, min_size=1, max_size=4))
def test_every_kind_of_table_gives_its_rows_back(rows, tmp_path):
    for table in (rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert read_back(table, tmp_path) == rows


def test_cells_that_json_lacks_and_views_of_a_dataset(tmp_path):
    picture = PIL.Image.new("RGB", (2, 2))
    frame = pd.DataFrame({"q": ["a", None], "n": [np.arange(2), pd.NA], "on": [datetime.date(2020, 1, 2), picture]})
    assert read_back(frame, tmp_path) == [
        {"q": "a", "n": [0, 1], "on": "2020-01-02"},
        {"q": None, "n": None, "on": as_data_url(picture)},
    ]
    table = datasets.Dataset.from_dict({"q": list("abc")}).select([2, 0])
    assert read_back(table.with_format("torch"), tmp_path) == [{"q": "c"}, {"q": "a"}]
    doubled = table.with_transform(lambda batch: {"q": [2 * it for it in batch["q"]]})
    assert read_back(doubled, tmp_path) == [{"q": "cc"}, {"q": "aa"}]


def test_bad_rows_are_named(config):
    table = datasets.Dataset.from_dict({"question": ["a"]})
    for rows, problem in [
        ([{"question": "a"}, 3], "data.train: row 2 is a int"),
        ([{"question": {1}}], "row 1 cannot be stored as JSON: it holds a set"),
        ([{"question": "a"}, {"other": 1}], r"data\.train\.jsonl:2: this row has no prompt"),
        (pd.DataFrame(), "data.train has no rows"),
        (pd.Series(["a"]), "is a Series"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column called `a`"),
        (table.to_iterable_dataset(), "is a stream"),
        (datasets.DatasetDict(train=table, test=table), "has the splits train, test"),
    ]:
        with pytest.raises(treadle.InputError, match=problem):
            treadle.train(config | {"data": {"train": rows}})


def test_only_sources_and_models_are_taken_for_objects(config):
    rows, model = [{"question": "a", "source": "web"}], tiny.stock(config["model"])
    data = {"train": [pd.DataFrame(rows), "more.jsonl"], "eval": {"a": rows, "b": ["b.jsonl"]}}
    checked = load_config(config | {"data": data, "rewards": [{"name": len, "args": {"model": model}}]})
    assert [it.key for it in checked.objects.values()] == ["data.train.0", "data.eval.a"]
    assert checked.rewards[0].args["model"] is model
