"""Checkpoints in FP8 and MXFP4, written here, against plain ones of the values that they stand for."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import treadle
from tests import tiny, tiny_vision
from tests.launch.test_train import again, weights
from tests.model.test_loading import edit_config
from tests.trainer.test_equivalence import rank_of
from treadle.launch.export import export
from treadle.model.loading import describe, find_model, load_model
from treadle.system.files import write_files

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_fp8(name, weight, block):
    """The stored tensors, and their values."""
    rows, columns = weight.shape
    blocks = F.pad(weight, (0, -columns % block, 0, -rows % block)).unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    codes, values = (
        it.flatten(2).flatten(0, 1)[:rows, :columns].contiguous() for it in (codes, codes.float() * scales)
    )
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}, values


def in_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    generator = torch.Generator().manual_seed(len(name))
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
    exponents = torch.randint(-5, -2, codes.shape[:-1], generator=generator)
    values = (E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}, values


def shipped(folder, family, block=16):
    """The folders of a quantised checkpoint, and of its plain twin."""
    plain, quantised = folder / "plain", folder / "quantised"
    if family in tiny_vision.SHAPES:
        tiny_vision.save_model(plain, family)
    else:
        tiny.save_model(plain, family, intermediate_size=64 if family == "gpt_oss" else 48)
    values, stored = weights(plain), {}
    values |= {"mtp.mlp.up_proj.weight": torch.randn(48, 32)} if family == "qwen3_5" else {}
    for name, weight in values.items():
        some = {name: weight}
        if family == "gpt_oss" and weight.ndim == 3:
            some, values[name] = in_mxfp4(name, weight)
        elif family != "gpt_oss" and name.endswith("proj.weight") and weight.ndim == 2:
            some, values[name] = in_fp8(name, weight, block)
        stored |= some
    save_file({name: it.clone() for name, it in values.items()}, plain / "plain.tmp")
    (plain / "plain.tmp").replace(plain / "model.safetensors")
    shutil.copytree(plain, quantised)
    save_file(stored, quantised / "model.safetensors")
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    edit_config(quantised, quantization_config={"quant_method": "mxfp4"} if family == "gpt_oss" else fp8)
    return str(quantised), str(plain)


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", 16), ("gpt_oss", 0), ("llama", 20), ("qwen3_5", 16)])
def test_it_loads_as_its_plain_twin(family, block, tmp_path):
    ours, plain = (load_model(find_model(it), torch.float32).state_dict() for it in shipped(tmp_path, family, block))
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_reads_these_files_the_same_way(family, tmp_path):
    quantised, plain = shipped(tmp_path, family)
    settings = json.loads(Path(quantised, "config.json").read_text())["quantization_config"]
    edit_config(Path(quantised), quantization_config=settings | {"dequantize": True})
    torch.testing.assert_close(tiny.stock(quantised).state_dict(), tiny.stock(plain).state_dict(), atol=0, rtol=0)


def assert_plain_and_equal(folder, expected):
    assert "quantization_config" not in Path(folder, "config.json").read_text()
    torch.testing.assert_close(weights(folder), weights(expected), atol=0, rtol=0)
    source = find_model(str(folder))
    report = source.load(source.auto_class, output_loading_info=True)[1]
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_a_trainers_export_is_the_plain_twin(tmp_path):
    quantised, plain = shipped(tmp_path, "qwen3_5")
    write_files(tmp_path, describe(find_model(quantised)))
    rank_of(quantised).export(tmp_path)
    assert_plain_and_equal(tmp_path, plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt_oss", []),
        ("qwen3_5", ["train.lora={}"]),
        ("qwen3_moe", ["precision=bf16"]),
        ("gpt_oss", ["train.lora.targets=experts", "train.quantize=4"]),
    ],
)
def test_a_run_is_its_plain_twins_and_exports_a_plain_model(config, family, more, tmp_path):
    config |= {"steps": 1, "checkpoint": {}}
    ours, plain = (again(config, Path(it).name, f"model={it}", *more) for it in shipped(tmp_path, family))
    export(ours.output_dir, None, tmp_path / "exported")
    for folder in (ours.model_dir, tmp_path / "exported"):
        assert_plain_and_equal(folder, plain.model_dir)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it, name: it.pop(f"{name}_scale_inv"), "cannot dequantise: it is torch.float8_e4m3fn, and has no"),
        (lambda it, name: it.update({name: it[name].view(torch.int8)}), "is torch.int8, and is not FP8"),
        (lambda it, name: it.update({f"{name}_scale_inv": torch.ones(1, 2)}), r"needs \(2, 2\) float scales"),
    ],
)
def test_another_layout_of_fp8_is_refused_by_its_tensor(damage, message, tmp_path):
    folder, _ = shipped(tmp_path, "llama")
    stored = {name: it.clone() for name, it in weights(folder).items()}
    damage(stored, "model.layers.0.self_attn.q_proj.weight")
    save_file(stored, Path(folder, "model.safetensors"))
    with pytest.raises(treadle.InputError, match=f"q_proj.weight.*{message}"):
        load_model(find_model(folder), torch.float32)


@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("awq", "steps=1", "is quantised with awq"),
        ("mxfp4", "steps=1", "is quantised with mxfp4"),
        ("fp8", "train.backend=megatron", "only train.backend: torch dequantises"),
        ("fp8", "rollout.engine=vllm", "ships in fp8, which a server would keep"),
    ],
)
def test_what_cannot_read_it_is_refused_before_any_worker(config, method, override, message, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.launch.training.start_roles", None)
    monkeypatch.setattr("treadle.launch.inputs.check_servers", lambda *_: None)
    folder = shutil.copytree(config["model"], tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": method})
    with pytest.raises(treadle.InputError, match=message):
        again(config, "run", f"model={folder}", override)
