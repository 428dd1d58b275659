"""What a run leaves behind writes prompts as the run did, and can be evaluated and served."""

import hashlib
import json
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import treadle
from tests import tiny
from tests.launch.test_resume import contents
from tests.launch.test_train import rows
from tests.test_release import command
from treadle.checkpoint.description import HAS_TEMPLATE, with_template
from treadle.launch import serving
from treadle.launch.export import export
from treadle.model.loading import find_model

TEMPLATE = "  {% for m in messages %}[{{ m.content }}]{% endfor %}{{ mood }}{% if terse is false %}...{% endif %}"
TALK = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Why?"}]


def prompt(folder, **arguments):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(TALK, tokenize=False, **arguments)


@pytest.fixture
def trained(config, tmp_path):
    (file := tmp_path / "my.jinja").write_text(TEMPLATE)
    data = {"train": tiny.write_rows(tmp_path / "one.jsonl", [{"question": "Why?"}]), "system": "Be kind."}
    data["template"] = {"chat_template": str(file), "mood": 'it\'s "é"\n%}', "terse": False}
    return treadle.train(config | {"data": data}, ["steps=1", "checkpoint.keep=1", "train.lora={}"])


def test_every_folder_has_the_runs_template_with_its_arguments(trained, tmp_path, caplog):
    run = trained.output_dir
    (tmp_path / "my.jinja").unlink()
    export(run, None, tmp_path / "whole")
    export(run, None, tmp_path / "adapter", adapter=True)
    for folder in (run / "model", run / "adapter", tmp_path / "whole", tmp_path / "adapter"):
        assert prompt(folder) == rows(trained, "samples")[0]["prompt"]
        assert prompt(folder, mood="calm", terse=True) == "[Be kind.][Why?]calm"
        assert (folder / "config.json").exists() == (folder.name != "adapter")

    served = serving._configure(str(run), ["sampling.temperature=0"], tmp_path)
    assert "chat_template" not in served.data.template and served.sampling.temperature == 0
    assert "data.system, which the gateway never adds. Send it yourself: Be kind." in caplog.text

    checkpoint = run / "checkpoints/step-000001"
    for folder, hint in [
        (checkpoint / "model", f"Did you mean {checkpoint}"),
        (run / "checkpoints", f"Did you mean {run / 'model'}"),
    ]:
        with pytest.raises(treadle.InputError, match=hint):
            find_model(str(folder))


@pytest.mark.slow
def test_a_checkpoint_that_has_the_bases_template_takes_the_file_or_says_that_it_is_gone(trained, tmp_path, caplog):
    checkpoint = trained.output_dir / "checkpoints/step-000001"
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "model/chat_template.jinja").write_bytes(base := tiny.TEMPLATE.encode())
    manifest["files"]["model/chat_template.jinja"] = {"bytes": len(base), "sha256": hashlib.sha256(base).hexdigest()}
    del manifest["run"][HAS_TEMPLATE], manifest["sha256"]
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))
    export(checkpoint, None, tmp_path / "with")
    assert prompt(tmp_path / "with") == prompt(trained.model_dir)
    (tmp_path / "my.jinja").unlink()
    export(checkpoint, None, tmp_path / "without")
    assert "has the base model's chat template, not the one that the run trained with" in caplog.text


def test_a_file_replaces_all_of_a_models_named_templates(tmp_path):
    files = {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b", "config.json": b"{}"}
    (file := tmp_path / "my.jinja").write_text("c")
    assert with_template(files, {"unmentioned": 1}) == files
    assert with_template(files, {"chat_template": file}) == {"chat_template.jinja": b"c", "config.json": b"{}"}


def test_an_evaluation_needs_no_training_data_and_keeps_its_samples(config, tmp_path, capsys):
    values = {"model": str(config["model"]), "data": {"eval": str(config["data"]["train"])}, "rewards": "f1"}
    values |= {"sampling": {"temperature": 0, "max_tokens": 2}, "batch": {"samples": 1}}
    (file := tmp_path / "eval.yaml").write_text(yaml.safe_dump(values))
    lines = treadle.evaluate(file)
    assert "Nothing is written" not in capsys.readouterr().err
    assert treadle.evaluate(values | {"output_dir": tmp_path / "run"}) == lines
    command("eval", str(file), f"output_dir={tmp_path / 'run'}", "log.samples=3")
    for number, samples in (("1", 10), ("2", 3)):
        assert tiny.read_rows(tmp_path / "run/evaluations" / number / "eval.jsonl") == lines
        assert len(tiny.read_rows(tmp_path / "run/evaluations" / number / "eval_samples.jsonl")) == samples
    treadle.train(config, ["steps=1"])  # In the same folder.
    for call in (treadle.train, lambda file: treadle.evaluate(file, ["data.holdout=2"])):
        with pytest.raises(treadle.InputError, match=r"data\.train is missing"):
            call(file)


def test_an_evaluation_leaves_a_training_runs_folder_alone_and_says_so(resumable, capsys):
    run = Path(resumable["output_dir"])
    treadle.evaluate(resumable)
    assert not run.exists() and "output_dir and log.samples have no effect" in capsys.readouterr().err
    treadle.train(resumable, ["steps=1"])
    before = contents(run)
    treadle.evaluate(resumable, [f"output_dir={run}"])
    assert contents(run) == before and "Nothing is written" in capsys.readouterr().err
