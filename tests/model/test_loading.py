import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, T5Config

from tests import tiny
from treadle import InputError
from treadle.model.attention import TreePlan
from treadle.model.loading import find_model, load_policy


def load(folder, dtype=torch.float32):
    return load_policy(find_model(folder), dtype, tiny.CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_path_that_a_family_takes(model_of, family, dtype, caplog):
    capabilities = load(model_of(family), dtype).capabilities
    assert (capabilities.packs, capabilities.decodes_packed) == (family not in tiny.PLAIN, family in tiny.FAST)
    assert capabilities.head is not None
    assert capabilities.decodes_packed or capabilities.stock_cache == (family != "openai-gpt")
    assert len([line for line in caplog.messages if "plain path" in line]) == (family in tiny.PLAIN)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_mix_samples_are_caught(model_of, dtype, monkeypatch, caplog):
    monkeypatch.setattr("treadle.model.policy.follow_trees", lambda _: None)
    assert not load(model_of("qwen3_5_text"), dtype).capabilities.packs
    assert re.search(r"because a pack of samples gives logits that are [\d.]+ from the stock ones", caplog.text)


def test_a_fast_path_that_raises_says_with_what_and_a_full_device_is_no_fault_of_its(model_of, monkeypatch, caplog):
    def fail(*_):
        raise error

    monkeypatch.setattr(TreePlan, "attend", fail)
    error = TypeError("an unexpected keyword")
    assert not load(model_of("llama"), torch.float32).capabilities.packs
    assert "because a pack of samples fails with TypeError: an unexpected keyword" in caplog.text
    error = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        load(model_of("llama"), torch.float32)


def test_stop_ids_come_from_the_tokenizer_and_the_generation_defaults(tmp_path):
    folder = tiny.save_model(tmp_path, "llama")
    GenerationConfig(eos_token_id=[1, 106]).save_pretrained(folder)
    assert find_model(folder).stop_ids == {1, tiny.EOS, 106}


def test_the_context_ends_where_long_rope_would_tie_samples_together(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}
    folder = tiny.save_model(tmp_path, "llama", rope_parameters={"rope_type": "longrope", "factor": 32.0, **factors})
    assert find_model(folder).context == 64


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: w for name, w in weights.items() if name != "model.norm.weight"}, folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a model that can be read"),
        (lambda folder: T5Config().save_pretrained(folder), "not a causal language model"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (drop_a_weight, "lacks 1 of its weights, such as model.norm.weight"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "is quantised"),
        (lambda folder: edit_config(folder, model_type="mine", auto_map={"AutoConfig": "a.B"}), "trust_remote_code"),
    ],
)
def test_a_damaged_model_is_refused_by_its_cause(tmp_path, damage, message):
    damage(Path(folder := tiny.save_model(tmp_path / "m", "llama")))
    with pytest.raises(InputError, match=message):
        load(folder)
