"""Adapters, against peft's own model."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import treadle
from tests import tiny
from tests.launch.test_train import again, weights
from tests.trainer.test_equivalence import TURNS, WEIGHTS, relative_error
from treadle.checkpoint.tensors import Stored
from treadle.config import load_config
from treadle.launch.checks import check_model
from treadle.launch.export import export
from treadle.launch.specs import trainer_spec
from treadle.model.loading import find_model
from treadle.model.lora import exported_names
from treadle.records import Batch
from treadle.system.files import write_files
from treadle.trainer.torch.rank import TrainerRank

LORA = "train.lora={rank: 4, alpha: 6}"
EXPERTS = "train.lora.targets=[all-linear, experts]"
BATCH = Batch(TURNS, {"weight": WEIGHTS})


def logprob(scores, _):
    return scores.logprob


def trained(config, folder, *overrides):
    config = load_config(config | {"model": folder}, [LORA, "optimizer.lr=0.05", *overrides])
    rank = TrainerRank(trainer_spec(config, 9))
    source = find_model(folder)
    rank.update(BATCH, logprob, 1)
    return rank, check_model(config, source)


def exported(rank):
    return exported_names(rank.optimizer.masters, "model")


def logprobs_of(model):
    return torch.cat([tiny.stock_logprobs(model, turn.context, turn.ids) for turn in TURNS])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, "all-linear") for family in ("llama", "gpt2", "qwen3_moe", "granitemoe", "qwen3_5_text")),
        ("qwen3_moe", "all-linear, experts"),
        ("gpt_oss", "experts"),
        ("granitemoe", "experts.gate_up_proj"),
        pytest.param("mixtral", "q_proj, mlp.experts.down_proj", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "all-linear, experts", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "all-linear, experts", marks=pytest.mark.slow),
    ],
)
def test_gradients_the_adapter_and_the_synced_weights_are_pefts(config, model_of, family, targets, tmp_path):
    options = ["algorithm.kl=0.1", "train.activation_checkpointing=true", f"train.lora.targets=[{targets}]"]
    rank, description = trained(config, model_of(family), *options)
    write_files(tmp_path, description)
    rank.export(tmp_path, True)
    theirs = peft.PeftModel.from_pretrained(tiny.stock(model_of(family)), tmp_path, is_trainable=True).eval()

    reference = rank.frozen["reference"].score(TURNS).logprob
    _, scores = rank.backward(BATCH, logprob)()

    (expected := logprobs_of(theirs)).backward(torch.from_numpy(WEIGHTS))
    np.testing.assert_allclose(scores.logprob, expected.detach(), atol=1e-4)
    gradients = {name.replace(".default", ""): p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    ours = {theirs: rank.optimizer.masters[name].grad for name, theirs in exported(rank).items()}
    assert ours.keys() == gradients.keys() and relative_error(ours, gradients) < 1e-4
    assert any(".experts." in name for name in ours) == ("experts" in targets)
    assert rank.frozen["reference"].backend.policy is rank.policy and np.abs(reference - scores.logprob).mean() > 0.1
    np.testing.assert_allclose(reference, logprobs_of(tiny.stock(model_of(family))).detach(), atol=1e-4)
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(dict(rank.stream()), weights(tmp_path / "merged"))


def test_a_hundred_syncs_in_bf16_leave_the_base_alone(config, model_of):
    rank, _ = trained(config, model_of("llama"), "precision=bf16")
    for _ in range(100):
        list(rank.stream())
    base = {
        name.replace(".base_layer", ""): p for name, p in rank.policy.model.named_parameters() if not p.requires_grad
    }
    expected = {name: tensor.bfloat16() for name, tensor in weights(model_of("llama")).items()}
    torch.testing.assert_close(base, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_learns_stores_only_adapters_resumes_and_exports_both_ways(resumable, tmp_path):
    resumable |= {"optimizer": {"lr": 0.03}, "batch": {"prompts": 4, "samples": 8}}
    resumable["rewards"] = [lambda completion_ids: sum(10 <= i < 26 for i in completion_ids) / 8]
    whole = again(resumable, "whole", LORA, "steps=16")
    again(resumable, "parts", LORA, "steps=7")
    resumed = again(resumable, "parts", LORA, "steps=16")
    assert whole.metrics[-1]["reward"] > whole.metrics[0]["reward"] + 0.1
    torch.testing.assert_close(weights(resumed.model_dir), weights(whole.model_dir), atol=0, rtol=0)
    stored = Stored(whole.output_dir / "checkpoints/step-000016").specs
    assert [name for name in stored if ".lora_" not in name] == ["updates"]

    export(whole.output_dir, None, tmp_path / "merged")
    export(whole.output_dir, None, tmp_path / "adapter", adapter=True)

    torch.testing.assert_close(weights(tmp_path / "merged"), weights(whole.model_dir), atol=0, rtol=0)
    adapters = [load_file(folder / "adapter/adapter_model.safetensors") for folder in (tmp_path, whole.output_dir)]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logprobs_of(loaded), logprobs_of(tiny.stock(whole.model_dir)), atol=1e-4, rtol=0)


def test_targets(config, model_of):
    rank, _ = trained(config, model_of("llama"), "train.lora.targets=[q_proj, mlp.up_proj]")
    assert {name.split(".")[-3] for name in rank.optimizer.masters} == {"q_proj", "up_proj"}
    with pytest.raises(treadle.InputError, match=r"has `qproj`.*Did you mean `q_proj`"):
        treadle.train(config, ["train.lora.targets=qproj"])


def test_a_bare_name_never_means_the_fused_experts(config, model_of):
    rank, _ = trained(config, model_of("qwen3_next"), "train.lora.targets=down_proj")
    assert {name.split(".")[-4] for name in rank.optimizer.masters} == {"shared_expert"}


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", [], "has `experts`, but no such layer"),
        ("qwen3_moe", ["train.backend=megatron"], "names experts, which does not work with train.backend: megatron"),
        ("qwen3_moe", ["train.devices=2", "train.expert=2"], "names experts, which does not work with train.expert"),
        ("qwen3_moe", ["train.compile=true"], "names experts, which does not work with train.compile"),
    ],
)
def test_where_experts_cannot_have_adapters(config, model_of, family, overrides, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config | {"model": model_of(family)}, [EXPERTS, *overrides])
