"""A model that is filled tensor by tensor, against one that transformers has loaded. The layouts' tests split it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny, tiny_vision
from treadle.errors import InputError
from treadle.model.loading import find_model, load_model
from treadle.model.shards import ShardLoader, load_split_policy

QUICK = ("llama", "qwen3_moe", "deepseek_v3")


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_loads_as_transformers_does(folder):
    source = find_model(str(folder))
    assert ShardLoader(source, torch.bfloat16).unreadable is None
    ours = load_split_policy(source, torch.bfloat16, tiny.CPU, lambda model: None).model
    torch.testing.assert_close(tensors(ours), tensors(load_model(source, torch.bfloat16)), atol=0, rtol=0)


def rewritten(original, folder, change):
    file = shutil.copytree(original, folder / "model") / "model.safetensors"
    save_file(change(load_file(f"{original}/model.safetensors")), file, {"format": "pt"})
    return file.parent


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(it, marks=() if it in QUICK else pytest.mark.slow)
        for it in (*tiny.FAMILIES, *tiny.OTHERS, *tiny_vision.SHAPES)
    ],
)
def test_every_tensor_and_dtype_is_that_of_transformers(model_of, family):
    assert_loads_as_transformers_does(model_of(family))


def test_a_checkpoint_of_the_bare_decoder(model_of, tmp_path):
    def bare(stored):
        return {name.removeprefix("transformer."): it for name, it in stored.items()}

    assert_loads_as_transformers_does(rewritten(model_of("gpt2"), tmp_path, bare))


def test_a_missing_or_misshapen_tensor_is_named(model_of, tmp_path):
    name = "model.norm.weight"
    lacking = rewritten(model_of("llama"), tmp_path / "a", lambda them: {k: v for k, v in them.items() if k != name})
    with pytest.raises(InputError, match=f"lacks 1 of its weights, such as {name}"):
        load_split_policy(find_model(str(lacking)), torch.float32, tiny.CPU, lambda model: None)
    wide = rewritten(model_of("llama"), tmp_path / "b", lambda them: them | {name: torch.ones(33)})
    with pytest.raises(InputError, match=rf"{name} cannot be read .* It is \(33,\), and the config says \(32,\)"):
        load_split_policy(find_model(str(wide)), torch.float32, tiny.CPU, lambda model: None)
