"""Text models inside vision-language checkpoints, saved by the hub's own classes, and what an export gives back."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import treadle
from tests import tiny
from tests.launch.test_on_ray import TWO, assert_same_run
from tests.launch.test_train import again
from tests.test_release import command
from treadle.launch.export import best_step, export
from treadle.model.loading import find_model, load_model, named_skeleton
from treadle.model.names import checkpoint_parts

TEXT = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPES = {
    "qwen3_5": (tiny.HYBRID["qwen3_5_text"], QWEN_VISION),
    "qwen3_5_moe": (tiny.HYBRID["qwen3_5_text"] | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_VISION),
    "gemma3": (tiny.FAST["gemma3_text"], SIGLIP | {"image_size": 32, "patch_size": 2, "vision_use_head": False}),
}
SIDE_FILES = {"preprocessor_config.json": b'{"size": 3}', "tokenizer.model": b"pieces", "LICENSE": b"Free."}


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.fixture(scope="module", params=SHAPES)
def base(request, tmp_path_factory):
    folder, (text, vision) = tmp_path_factory.mktemp(request.param), SHAPES[request.param]
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, text_config=TEXT | text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    if request.param == "qwen3_5_moe":  # The hub's has its experts fused.
        save_file({name: it.clone() for name, it in model.state_dict().items()}, folder / "model.safetensors")
    if "qwen" in request.param:
        save_file(tensors(folder) | {"mtp.fc.weight": torch.randn(32, 64)}, folder / "model.safetensors")
    for name, content in SIDE_FILES.items():
        (folder / name).write_bytes(content)
    return str(folder)


def loaded(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_whole(folder, base):
    before, after = tensors(base), tensors(folder)
    assert after.keys() == before.keys() and type(loaded(folder)) is type(loaded(base))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert all(Path(folder, name).read_bytes() == content for name, content in SIDE_FILES.items())
    assert AutoConfig.from_pretrained(folder).architectures == AutoConfig.from_pretrained(base).architectures


def test_an_empty_model_names_its_tensors_as_a_loaded_one_does(base):
    source = find_model(base)
    assert checkpoint_parts(named_skeleton(source, torch.float32)) == checkpoint_parts(load_model(source, "auto"))


def test_an_export_holds_all_that_came_in(config, base, tmp_path):
    result = again(config | {"model": base}, "run", "steps=1", "checkpoint.keep=1")
    assert_whole(result.model_dir, base)
    export(result.output_dir, None, tmp_path / "exported")
    torch.testing.assert_close(tensors(tmp_path / "exported"), tensors(result.model_dir), atol=0, rtol=0)


def test_an_adapter_fits_the_original_class(config, base, tmp_path):
    result = again(config | {"model": base}, "run", "steps=1", "checkpoint.keep=1", "train.lora.rank=2")
    export(result.output_dir, None, tmp_path / "adapter", adapter=True)
    export(result.output_dir, None, tmp_path / "merged")
    ids = torch.arange(3, 12)[None]
    expected = loaded(result.model_dir)(ids).logits
    assert not expected.allclose(loaded(base)(ids).logits, atol=1e-3)
    for adapter in (result.output_dir / "adapter", tmp_path / "adapter"):
        torch.testing.assert_close(
            peft.PeftModel.from_pretrained(loaded(base), adapter)(ids).logits, expected, atol=1e-4, rtol=0
        )
    assert_whole(tmp_path / "merged", base)


@pytest.mark.parallel
def test_two_ranks_train_it_as_one_does(config, base, cluster):
    config |= {"model": base, "steps": 2, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    result = again(config, "two", *TWO)
    assert_whole(result.model_dir, base)
    assert_same_run(result, again(config, "one"))


def test_a_stored_copy_of_tied_embeddings_is_the_trained_one_and_needs_the_base(config, tmp_path, caplog):
    base = shutil.copytree(config["model"], tmp_path / "base")
    stored = tensors(base)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    result = again(config | {"model": str(base)}, "run", "steps=1", "checkpoint.keep=1")
    trained = tensors(result.model_dir)
    assert trained["lm_head.weight"].equal(trained["model.embed_tokens.weight"])
    assert not trained["lm_head.weight"].equal(stored["model.embed_tokens.weight"])
    shutil.rmtree(base)
    export(result.output_dir, None, tmp_path / "exported")  # It loads without the copy.
    assert "lm_head.weight" not in tensors(tmp_path / "exported") and "The export lacks 1 tensors" in caplog.text


def test_bf16_and_the_best_checkpoint(resumable, tmp_path):
    options = ["export.dtype=bf16", "eval.every=1", "checkpoint={every: 1, keep: 9}"]
    result = treadle.train(resumable, options)
    best = max(result.evals[1:], key=lambda line: line["reward"])["step"]
    assert best_step(result.output_dir) == best
    command("export", str(result.output_dir), "--best", "--dtype", "bf16", "--to", str(tmp_path / "best"))
    for step, folder in ((best, tmp_path / "best"), (4, result.model_dir)):
        export(result.output_dir, step, exact := tmp_path / f"exact-{folder.name}")
        rounded = {name: tensor.bfloat16() for name, tensor in tensors(exact).items()}
        torch.testing.assert_close(tensors(folder), rounded, atol=0, rtol=0)
        dtypes = [json.loads((it / "config.json").read_text())["dtype"] for it in (exact, folder)]
        assert dtypes == ["float32", "bfloat16"]
