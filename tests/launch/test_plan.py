import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import treadle
from tests import tiny
from tests.trainer.test_equivalence import rank_of
from treadle import InputError
from treadle.config import load_config
from treadle.launch.plan import make_plan, sizes
from treadle.launch.plan.memory import Estimate, Work
from treadle.launch.plan.search import could_fit, settle
from treadle.launch.plan.sizes import Machine, Sizes

GIB = 1 << 30
# Its published count is 8,190,735,360.
QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.fixture
def large(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    return config | {"model": str(tmp_path), "sampling": {"max_tokens": 8000}, "rewards": ["math"]}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "qwen3_5_text", "bloom"])
def test_it_counts_what_transformers_loads(config, model_of, family):
    made = make_plan(load_config(config | {"model": model_of(family), "rewards": ["f1"]}))
    assert made["parameters"] == tiny.stock(model_of(family)).num_parameters() and made["fits"]
    assert (made["batch"]["completions"], made["batch"]["epochs"]) == (12, 0.9)


@pytest.mark.parametrize("more", [[], ["train.lora={}"]])
@pytest.mark.parametrize("vision", ["frozen", "train"])
def test_it_counts_what_trains_of_a_vision_tower(config, model_of, vision, more):
    overrides = [f"model={model_of('qwen3_vl')}", f"train.vision={vision}", *more]
    masters = rank_of(model_of("qwen3_vl"), *overrides).optimizer.masters
    assert make_plan(load_config(config, overrides))["trained_parameters"] == sum(map(torch.numel, masters.values()))


def test_a_checkpoints_size_with_adapters(config):
    config |= {"train": {"lora": {"rank": 4}}, "checkpoint": {}, "steps": 1}
    saved = next(treadle.train(config).output_dir.glob("checkpoints/*/rank-*.safetensors")).read_bytes()
    assert make_plan(load_config(config))["checkpoint_bytes"] == pytest.approx(
        len(saved) - int.from_bytes(saved[:8], "little"), abs=64
    )


@pytest.mark.parametrize("backend", ["torch", "megatron"])
def test_from_a_config_json_alone_it_finds_layouts_that_fit(large, backend):
    made = make_plan(config := load_config(large, [f"train.backend={backend}"]), 80 * GIB)
    state = made["memory"]["train"]["training"]
    assert made["parameters"] == 8_190_735_360 == (state["weights"] + state["optimizer"] + state["gradients"]) / 18
    assert not made["fits"] and len(made["alternatives"]) == 3
    nearest = made["alternatives"][0]
    again = make_plan(load_config(config, nearest["overrides"]), 80 * GIB)
    assert again["fits"] and again["peak_bytes"] == nearest["peak_bytes"] and again["pools"][0]["devices"] <= 8


def planned(large, shape, *overrides, **machine):
    Path(large["model"], "config.json").write_text(json.dumps(QWEN3_8B | shape))
    return make_plan(load_config(large, overrides), 80 * GIB, **machine)


def chosen(made):
    return {key for key, value in made["settings"].items() if value is True} - {"compile"}


def test_8b_with_lora_and_long_completions_fits_by_itself(large):
    made = planned(large, {}, "train.lora={}", "sampling.max_tokens=16000")
    assert made["fits"] and chosen(made) == {"activation_checkpointing"} and made["cache"]["sequences"] >= 16
    assert made["cache"]["tokens"] * 36 * 2 * 8 * 128 * 2 == made["memory"]["rollout"]["sampling"]["cache"]
    fixed = planned(large, {}, "train.lora={}", "sampling.max_tokens=16000", "train.activation_checkpointing=false")
    assert not fixed["fits"] and fixed["alternatives"][0]["overrides"] == ["train.activation_checkpointing=auto"]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(100, set()), (2048, {"offload"}), (4000, {"offload"}), (16000, {"offload", "activation_checkpointing"})],
)
def test_4b_fits_one_device_with_the_fewest_savings(large, tokens, expected):
    made = planned(large, QWEN3_4B, f"sampling.max_tokens={tokens}")
    assert made["fits"] and chosen(made) == expected and made["settings"]["micro_batch_tokens"] > tokens
    assert made["cache"]["sequences"] >= min(64, 400_000 // tokens)


@pytest.mark.slow
def test_host_memory_is_planned_and_decides_against_offloading(large):
    roomy = planned(large, QWEN3_4B, "sampling.max_tokens=2048", "checkpoint.keep=1")
    assert roomy["host_memory"]["offloaded"] == roomy["host_memory"]["checkpoint"] == 12 * roomy["parameters"]
    tight = planned(large, QWEN3_4B, "sampling.max_tokens=2048", "checkpoint.keep=1", host_memory=64 * GIB)
    assert tight["fits"] and chosen(tight) == {"activation_checkpointing"}
    assert not planned(large, QWEN3_4B, "checkpoint.keep=1", host_memory=46 * GIB)["fits"]


def test_every_memory_setting_is_tried_before_more_devices(large):
    made = planned(large, QWEN3_30B, "train.devices=8", "rollout.devices=8", "sampling.max_tokens=4000")
    assert made["parameters"] // 10**8 == 305 and made["alternatives"][0]["overrides"] == ["rollout.sleep_level=2"]


@pytest.mark.parametrize("layout", [[], ["runtime=ray"], ["rollout.engine=sglang"]])
def test_roles_that_never_sleep_share_the_device(large, layout):
    made = planned(large, QWEN3_4B, "train.lora={}", "sampling.max_tokens=2000", "rollout.sleep_level=0", *layout)
    assert made["fits"] and "offload" not in chosen(made) and made["cache"]["sequences"] > 32
    assert made["memory"]["rollout"]["training"] == made["memory"]["rollout"]["sampling"]
    with pytest.raises(InputError, match="nothing is offloaded"):
        load_config(large, ["rollout.sleep_level=0", "train.offload=true"])


@given(
    st.sampled_from([8, 24, 80, 141]),
    st.sampled_from([16, 1000, 30000]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from(
        ["rollout.sleep_level=0", "rollout.sleep_level=2", "colocate=[]", "train.lora={}", "algorithm.kl=1"]
    ),
)
def test_what_the_plan_chooses_fits_if_any_choice_does(large, gib, tokens, devices, setting):
    config = load_config(
        large, [f"train.devices={devices}", f"rollout.devices={devices}", f"sampling.max_tokens={tokens}", setting]
    )
    shape = AutoConfig.for_model(**QWEN3_8B | QWEN3_4B)
    sizes = Sizes(shape, 4 * 10**9, 10**7 * bool(config.train.lora), 0, 4 * 10**8, 73728, has_layers=True)
    asked = Estimate(
        config,
        Work(sizes, {"reference": sizes}, 50, 50 + tokens, 50 + tokens),
        Machine(torch.device("cuda"), gib * GIB, 2, 8),
    )
    frugal = {"activation_checkpointing": True, "offload": config.rollout.sleep_level > 0, "micro_batch_tokens": 512}
    least = asked.updated(
        {f"train.{key}": value for key, value in frugal.items()} | {"rollout.cache_tokens": 50 + tokens}
    )
    assert (settled := settle(asked)).fits == least.fits == could_fit(asked) and settled.cache_tokens >= 50 + tokens
    assert settle(settled).config == settled.config


def test_a_run_follows_its_plan(config, tmp_path, monkeypatch):
    config |= {
        "rollout": {"cache_tokens": 100},
        "model": tiny.save_model(tmp_path / "deep", "llama", num_hidden_layers=8),
    }
    roomy = make_plan(load_config(config))
    assert chosen(roomy) == set()
    monkeypatch.setattr(sizes, "total_memory", lambda device: roomy["peak_bytes"] - 1)
    facts = json.loads((treadle.train(config).output_dir / "run.json").read_text())
    assert (facts["activation_checkpointing"], facts["offload"], facts["compile"]) == (True, False, False)


def test_it_makes_the_checks_that_train_does(large):
    with pytest.raises(InputError, match="32 attention heads"):
        make_plan(load_config(large, ["train.devices=3", "train.tensor=3"]))
    with pytest.raises(InputError, match="Did you mean `math`"):
        make_plan(load_config(large, ["rewards=[maths]"]))


def test_train_refuses_a_model_that_cannot_fit(config, monkeypatch):
    monkeypatch.setattr(sizes, "total_memory", lambda device: 1000)
    with pytest.raises(InputError, match="The weights, gradients and optimizer alone take"):
        treadle.train(config)
