"""A run, a checkpoint or an adapter as a model, and an adapter that goes on training."""

import json
import math
import shutil

import pandas as pd
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import treadle
from tests import tiny
from tests.launch.test_resume import assert_identical
from tests.launch.test_revisions import OLD, refs  # noqa: F401
from tests.launch.test_train import again, rows, weights
from tests.test_release import command
from treadle.config import load_config
from treadle.launch.export import export
from treadle.launch.plan import make_plan

STILL = ["steps=1", "optimizer.lr=0", "checkpoint.keep=0"]
IDS = torch.tensor([[5, 9, 77, 3]])


@pytest.fixture
def config(resumable):
    return resumable | {"checkpoint": {"keep": 0}, "eval": {"every": 1}}


def with_adapter(base, **options):
    """peft's own, with factors that already change the model."""
    torch.manual_seed(1)
    settings = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(**settings | options)).eval()


def assert_same_logits(folder, model):
    torch.testing.assert_close(tiny.stock(folder)(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_stage_starts_from_a_run_and_resumes_whatever_becomes_of_that(config, tmp_path):
    parent = again(config, "parent", "steps=1", "checkpoint.keep=1").output_dir
    export(parent, 1, tmp_path / "exported")
    options = ["algorithm.kl=0.5", "steps=2"]
    expected = again(config, "exported", *options, f"model={tmp_path / 'exported'}")
    options += [f"model={parent}@1"]
    again(config, "child", *options, "steps=1", "checkpoint.keep=1")
    for name in (parent, f"{parent}@1", parent / "checkpoints/step-000001"):
        assert make_plan(load_config(config | {"model": name}))["parameters"] > 0
    for name, problem in {f"{parent}@2": "model: .* no checkpoint of step 2", f"{parent}@x": "step's number"}.items():
        with pytest.raises(treadle.InputError, match=problem):
            again(config, "other", f"model={name}")
    shutil.rmtree(parent)
    assert_identical(child := again(config, "child", *options), expected)
    assert load_config(child.output_dir / "config.yaml").model == f"{parent}@1"


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {}])
def test_every_name_of_a_run_is_its_model_in_every_role(config, lora, tmp_path):
    config |= {"optimizer": {"lr": 0.1}}
    parent = again(config | {"train": {"lora": lora}}, "parent", "steps=1", "checkpoint.keep=1")
    run = parent.output_dir
    names = [run, f"{run}@1", run / "checkpoints/step-000001", *([run / "adapter"] if lora == {} else [])]
    for number, name in enumerate(names):
        (line,) = treadle.evaluate(config | {"model": name, "teacher": str(parent.model_dir)})
        assert line["reward"] == parent.evals[-1]["reward"] and line["divergence"] < 1e-6
        taught = again(config | {"model": parent.model_dir, "teacher": str(name)}, number, *STILL)
        assert abs(taught.metrics[0]["teacher_kl"]) < 1e-5
    command("export", f"{run}@1", "--to", str(tmp_path / "exported"))
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(parent.model_dir))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_adapter_is_a_model(config, tmp_path, model_of, options):
    (adapted := with_adapter(tiny.stock(config["model"]), **options)).save_pretrained(folder := tmp_path / "adapter")
    assert_same_logits(again(config, "a", f"model={folder}", *STILL).model_dir, adapted)
    settings = json.loads((folder / "adapter_config.json").read_text())
    shallow = tiny.save_model(tmp_path / "shallow", "llama", num_hidden_layers=1)
    for base, problem in {shallow: "does not fit its base", "/absent": "base of the adapter"}.items():
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": base}))
        with pytest.raises(treadle.InputError, match=problem):
            again(config, "b", f"model={folder}")


@pytest.mark.slow
def test_an_adapter_and_its_base_can_be_on_the_hub(config, refs):  # noqa: F811
    repository = refs.parent.with_name("models--org--adapter")
    adapted = with_adapter(tiny.stock(config["model"]))
    adapted.peft_config["default"].base_model_name_or_path = "org/tiny"
    adapted.save_pretrained(repository / "snapshots" / OLD, save_embedding_layers=False)
    shutil.copytree(refs, repository / "refs")
    assert_same_logits(again(config, "a", "model=org/adapter", *STILL).model_dir, adapted)
    assert_same_logits(again(config, "b", "model=org/tiny", "train.lora.init=org/adapter", *STILL).model_dir, adapted)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {}])
def test_a_reward_models_run_is_a_sequence_classifier(config, lora, tmp_path):
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(4)]
    scorer = {"model": config["model"], "algorithm": "reward_model", "data": {"train": pairs}, "train": {"lora": lora}}
    scorer |= {"steps": 1, "optimizer": {"lr": 0.1}}
    parent = treadle.train(scorer | {"output_dir": tmp_path / "scorer"})
    names = [f"{parent.output_dir}@1"]
    if lora == {}:
        names.append(shutil.copytree(parent.output_dir / "adapter", tmp_path / "alone"))
    load = AutoModelForSequenceClassification.from_pretrained
    starts = [{"model": name} for name in names] + [{"train": {"lora": {"init": name}}} for name in names[1:]]
    for number, start in enumerate(starts):
        child = treadle.train(scorer | start | {"output_dir": tmp_path / str(number)}, STILL)
        torch.testing.assert_close(load(child.model_dir)(IDS).logits, load(parent.model_dir)(IDS).logits)


@pytest.mark.slow
def test_a_reward_models_run_scores_in_a_mixture_of_objects_and_can_then_go(config, tmp_path):
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(4)]
    scorer = {"model": config["model"], "algorithm": "reward_model", "data": {"train": pairs}, "steps": 1}
    parent = treadle.train(scorer | {"output_dir": tmp_path / "scorer", "optimizer": {"lr": 0.1}})

    def scored_by(model):
        rewards = [{"name": "reward_model", "args": {"model": model}}]
        own = {"source": [{"question": "How?"}], "name": "own", "rewards": rewards}
        return config | {"rewards": rewards, "data": config["data"] | {"train": [own, {"source": pd.DataFrame(pairs)}]}}

    loaded = AutoModelForSequenceClassification.from_pretrained(parent.model_dir)
    expected, by_name = again(scored_by(loaded), "loaded", "steps=2"), scored_by(f"{parent.output_dir}@1")
    again(by_name, "named", "steps=1", "checkpoint.keep=1")
    shutil.rmtree(parent.output_dir)
    assert_identical(again(by_name, "named", "steps=2"), expected)
    assert_identical(treadle.train(expected.output_dir / "config.yaml"), expected)


def assert_reference_is(start, result):
    """With k1, `kl` is the mean over the sampled tokens of the policy's log-probability less the reference's."""
    differences = [
        torch.tensor(it["logprobs"]) - tiny.stock_logprobs(start, it["prompt_ids"], it["completion_ids"])
        for it in rows(result, "samples")
        if it["step"] == 2
    ]
    assert abs(result.metrics[0]["kl"]) < 1e-5 < 1e-3 < abs(result.metrics[1]["kl"])
    assert result.metrics[1]["kl"] == pytest.approx(torch.cat(differences).mean().item(), abs=1e-4)
    assert max(line["logprob_gap"] for line in result.metrics) < 1e-4


GOES_ON = ["algorithm={kl: 0.1, kl_estimator: k1}", "steps=2", "optimizer.lr=0.01"]


def test_an_adapter_goes_on_training_and_the_reference_is_where_it_started(config, tmp_path):
    (start := with_adapter(tiny.stock(config["model"]))).save_pretrained(folder := tmp_path / "adapter")
    options = [f"train.lora.init={folder}", *GOES_ON]
    result = again(config, "unbroken", *options)
    assert_reference_is(start, result)
    lora = load_config(result.output_dir / "config.yaml").train.lora
    assert (lora.rank, lora.alpha, lora.targets) == (2, 3, ("down_proj", "q_proj"))
    trained = peft.PeftModel.from_pretrained(tiny.stock(config["model"]), result.output_dir / "adapter")
    assert_same_logits(result.model_dir, trained)
    for override, problem in {
        "train.lora.rank=8": "rank is 2, not 8",
        "train.lora.alpha=32": "alpha is 3, not 32",
        "train.lora.targets=v_proj": "other layers: down_proj, q_proj",
        f"model={folder}": "would be applied twice",
        "scorers.reference.devices=1": "lack the adapter",
    }.items():
        with pytest.raises(treadle.InputError, match=problem):
            again(config, "refused", *options, override)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [[], ["train.devices=2"], ["train.devices=2", "train.tensor=2"], ["train.backend=megatron"]], ids=str
)
def test_a_lora_runs_adapter_goes_on_in_any_layout_and_resumes_without_it(config, layout, request):
    if layout:
        request.getfixturevalue("cluster")
    parent = again(config, "parent", "train.lora.rank=2", "optimizer.lr=0.03", "steps=1", "checkpoint.keep=1")
    start, options = tiny.stock(parent.model_dir), [f"train.lora.init={parent.output_dir}@1", *GOES_ON, *layout]
    again(config, "child", *options, "steps=1", "checkpoint.keep=1")
    with pytest.raises(treadle.InputError, match="applied twice"):
        again(config, "twice", *options, f"model={parent.model_dir}")
    unbroken = None if layout else again(config, "unbroken", *options)
    shutil.rmtree(parent.output_dir)
    assert_reference_is(start, child := again(config, "child", *options))
    if unbroken:
        assert_identical(child, unbroken)


@pytest.mark.slow
def test_dpo_starts_level_with_the_adapter_that_it_goes_on_from(config, tmp_path):
    with_adapter(tiny.stock(config["model"])).save_pretrained(tmp_path / "adapter")
    pairs = [{"prompt": "Why?", "chosen": "yes", "rejected": "no"}]
    dpo = {"model": config["model"], "algorithm": "dpo", "data": {"train": pairs}, "output_dir": tmp_path / "run"}
    first, second = treadle.train(dpo, [f"train.lora.init={tmp_path / 'adapter'}", *GOES_ON[1:]]).metrics
    assert second["loss"] < first["loss"] == pytest.approx(math.log(2))


@pytest.mark.slow
def test_a_branch_keeps_the_model_that_its_parent_had_pinned(config):
    first = again(config, "first", "steps=1").output_dir
    options = [f"model={first}", "algorithm.kl=0.5", "steps=2", "checkpoint={every: 1}"]
    parent = again(config, "parent", *options)
    shutil.rmtree(first)
    assert_identical(treadle.train(config, options, start_from=f"{parent.output_dir}@1"), parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        (
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
        ("qwen3_5", {"target_modules": ["q_proj"]}),  # By its text model's class, whose layers have other names.
    ],
)
def test_pefts_ways_of_laying_out_an_adapter(config, model_of, tmp_path, family, options):
    config |= {"model": model_of(family)}
    (adapted := with_adapter(tiny.stock(config["model"]), **options)).save_pretrained(folder := tmp_path / "adapter")
    for key in ("train.lora.init", "model"):
        assert_same_logits(again(config, key, f"{key}={folder}", *STILL).model_dir, adapted)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"modules_to_save": ["norm"]}, "norm.weight, which this run would not"),
    ],
)
def test_an_adapter_that_is_more_than_lora_cannot_go_on(config, tmp_path, options, problem):
    with_adapter(tiny.stock(config["model"]), **options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(treadle.InputError, match=f"train.lora.init: .*{problem}"):
        again(config, "a", f"train.lora.init={tmp_path / 'adapter'}")
