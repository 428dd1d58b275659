"""Whole runs under each kind of parallelism, against the same config in one process."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import treadle
from tests import tiny, tiny_vision
from tests.engines import real
from tests.launch.test_on_ray import assert_same_run
from tests.launch.test_train import again, weights
from treadle.config.roles import TrainConfig
from treadle.launch.export import export
from treadle.trainer.megatron.families import check_family

MORE = pytest.mark.parallel


def overrides(layout):
    """`megatron 4 tensor=2` is four devices. Other keys are written in full."""
    backend, devices, *keys = layout.split()
    return [
        f"train.backend={backend}",
        f"train.devices={devices}",
        "ray.device=cpu",
        *(k if "." in k else f"train.{k}" for k in keys),
    ]


@pytest.mark.parametrize(
    ("family", "layout", "algorithm"),
    [
        pytest.param(
            "llama",
            "megatron 2 pipeline=2 rollout.devices=2 rollout.tensor=2 rollout.sleep_level=2",
            "grpo",
            marks=MORE,
        ),
        pytest.param("qwen3_5_text", "megatron 2 tensor=2", "grpo", marks=MORE),
        *(
            pytest.param(family, layout, algorithm, marks=MORE)
            for family, layout in [
                ("llama", "megatron 2 tensor=2"),
                ("llama", "megatron 2 pipeline=2"),
                ("llama", "megatron 2 context=2"),
                ("qwen3_moe", "megatron 2 expert=2"),
                ("llama", "megatron 4 tensor=2 pipeline=2"),
                ("qwen3_moe", "megatron 4 expert=2 pipeline=2"),
                ("llama", "megatron 4 tensor=2"),
                ("llama", "torch 4 tensor=2"),
                ("qwen3_moe", "torch 4 expert=2 rollout.devices=2 rollout.tensor=2"),
                ("llama", "torch 4 context=2"),
            ]
            for algorithm in ("grpo", "gkd")
        ),
    ],
)
def test_the_layout_changes_neither_samples_nor_gradients(cluster, config, model_of, family, layout, algorithm):
    options = [f"model={model_of(family)}", "sampling.temperature=0.7", "optimizer.eps=1e-5", "sync.bucket_mb=0.02"]
    options += ["algorithm.name=gkd", f"teacher.model={model_of('qwen3')}"] if algorithm == "gkd" else []
    assert_same_run(again(config, "split", *options, *overrides(layout)), again(config, "whole", *options))


@MORE
def test_a_tensor_parallel_run_resumes_as_a_pipeline_and_exports(cluster, resumable, tmp_path):
    again(resumable, "split", "steps=2", *overrides("megatron 2 tensor=2"))
    result = again(resumable, "split", *overrides("megatron 2 pipeline=2"))
    assert_same_run(result, again(resumable, "whole"), evals=False)
    export(result.output_dir, None, tmp_path / "exported")
    assert tiny.stock(tmp_path / "exported").model.norm.weight.equal(weights(result.model_dir)["model.norm.weight"])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", real.SERVERS)
def test_megatron_syncs_to_a_server(cluster, config, engine, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3", **real.WIDE_HEADS)
    result = again(
        config, "run", f"model={model}", "optimizer.lr=1e-2", *overrides("megatron 2 tensor=2"), *real.launching(engine)
    )
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in result.metrics)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "layout", ["megatron 2 tensor=2", "megatron 2 pipeline=2", "megatron 2 expert=2", "torch 2 context=2"]
)
def test_on_two_gpus(config, model_of, layout):
    options = [
        f"model={model_of('qwen3_moe')}",
        "rollout.devices=2",
        "rollout.tensor=2",
        *overrides(layout),
        "ray.device=gpu",
    ]
    assert all(line["logprob_gap"] < 0.1 and line["grad_norm"] > 0 for line in again(config, "run", *options).metrics)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_images_and_linear_attention_on_two_gpus(config, model_of, family, tmp_path):
    tiny_vision.picture(0).save(tmp_path / "0.png")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "Why?", "images": it} for it in (["0.png"], [], [])])
    options = [
        f"model={model_of(family)}",
        f"data.train={rows}",
        "rollout.devices=2",
        *overrides("megatron 2 tensor=2"),
    ]
    result = again(config, "run", *options, "ray.device=gpu")
    assert all(line["logprob_gap"] < 0.1 and line["grad_norm"] > 0 for line in result.metrics)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ({"context": 2}, {}, "train.context is 2, but model has linear attention"),
        ({"tensor": 2}, {"linear_num_key_heads": 1}, "must divide the linear_num_key_heads of model, which is 1"),
        ({"tensor": 2}, {"shared_expert_intermediate_size": 5}, "must divide the shared_expert_intermediate_size"),
    ],
)
def test_what_megatron_refuses_of_a_hybrid_model(layout, changes, message):
    shape = AutoConfig.for_model("qwen3_next", **tiny.HYBRID["qwen3_next"] | changes)
    with pytest.raises(treadle.InputError, match=message):
        check_family(shape, TrainConfig(backend="megatron", devices=2, **layout))


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", "megatron 4 tensor=4", "the model has 2 key-value heads. Use one of: 1, 2"),
        ("llama", "megatron 4 pipeline=4", "has 2 layers. Use one of: 1, 2"),
        ("llama", "megatron 4 tensor=2 pipeline=2 context=2", "context is 2, which does not divide the 1 devices"),
        ("llama", "torch 8 context=8", "4 attention heads on a rank"),
        ("llama", "torch 2 expert=2", "no experts"),
        ("qwen3_moe", "megatron 3 expert=3", "has 4 experts. Use one of: 1, 2, 4"),
        ("llama", "torch 2 pipeline=2", "needs train.backend: megatron"),
        ("gpt2", "megatron 1", "takes only: llama"),
        ("gemma3", "megatron 1", "is a gemma3_text, but train.backend megatron takes only"),
        ("qwen3_vl", "megatron 1 vision=train", "on Megatron the tower is frozen"),
        ("gpt2", "torch 2 tensor=2", "no plan"),
        ("llama", "torch 1 rollout.devices=4 rollout.tensor=4", "2 key-value heads"),
    ],
)
def test_what_does_not_divide_is_refused_before_ray_starts(config, model_of, family, layout, message, monkeypatch):
    monkeypatch.setattr("treadle.launch.training.start_roles", None)
    with pytest.raises(treadle.InputError, match=message):
        again(config, "run", f"model={model_of(family)}", *overrides(layout))


@MORE
def test_megatron_takes_a_tokenizer_that_has_code_of_its_own(cluster, config, tmp_path):
    folder = Path(tiny.save_model(tmp_path / "own", "llama"))
    (folder / "own.py").write_text(
        "import transformers\n\nclass Own(transformers.PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    options = [f"model={folder}", "trust_remote_code=true", "steps=1", *overrides("megatron 1")]
    assert again(config, "run", *options).metrics[0]["logprob_gap"] < 1e-4
