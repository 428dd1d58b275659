import json

import pytest

import treadle
from tests import tiny
from treadle import InputError
from treadle.config import load_config
from treadle.launch.plan import planning
from treadle.launch.plan.planning import make_plan

GIB = 1 << 30
# Its published count is 8,190,735,360.
QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


@pytest.fixture
def large(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    return config | {"model": str(tmp_path), "sampling": {"max_tokens": 8000}, "rewards": ["math"]}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "qwen3_5_text", "bloom"])
def test_it_counts_what_transformers_loads(config, model_of, family):
    made = make_plan(load_config(config | {"model": model_of(family), "rewards": ["f1"]}))
    assert made["parameters"] == tiny.stock(model_of(family)).num_parameters() and made["fits"]
    assert (made["batch"]["completions"], made["batch"]["epochs"]) == (12, 0.9)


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


def test_it_makes_the_checks_that_train_does(large):
    with pytest.raises(InputError, match="32 attention heads"):
        make_plan(load_config(large, ["train.devices=3", "train.tensor=3"]))
    with pytest.raises(InputError, match="Did you mean `math`"):
        make_plan(load_config(large, ["rewards=[maths]"]))


def test_train_refuses_a_model_that_cannot_fit(config, monkeypatch):
    monkeypatch.setattr(planning, "total_memory", lambda device: 1000)
    with pytest.raises(InputError, match="The weights, gradients and optimizer alone take"):
        treadle.train(config)
