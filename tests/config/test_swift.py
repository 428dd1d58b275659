"""ms-swift's configs."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests.rewards.test_styles import PLUGIN
from treadle import InputError
from treadle.config import load_config
from treadle.config.reading import load_with_account
from treadle.config.serialize import as_yaml
from treadle.config.swift.account import DEFAULTS, ONLY

GRPO = """
rlhf_type: grpo
model: a/b
dataset: a/c#2000
reward_funcs: accuracy
global_batch_size: 16
steps_per_generation: 4
num_train_epochs: 1
train_iters: 7
padding_free: true
colocate_groups: [[train, rollout]]
train: {gpus: 4, tuner_type: lora, tensor_model_parallel_size: 2, lr: 5e-5}
rollout: {gpus: 4, temperature: 0.1, vllm_gpu_memory_utilization: 0.4}
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text(GRPO)


def test_its_defaults_and_batch_arithmetic_are_kept():
    config, account = load_with_account("s.yaml")
    assert config.batch.model_dump() == {"prompts": 8, "samples": 8, "updates": 4}
    assert (config.epochs, config.steps, config.seed, config.checkpoint.every) == (1, None, 42, 125)
    assert (config.sampling.temperature, config.sampling.max_tokens, config.rewards[0].name) == (0.9, 512, "math")
    assert (config.algorithm.kl, config.algorithm.average) == (0.04, "sequence")
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.schedule, optimizer.betas, optimizer.weight_decay) == (
        5e-5,
        "cosine",
        (0.9, 0.95),
        0.1,
    )
    assert (config.train.backend, config.train.tensor, config.rollout.engine, config.devices) == (
        "megatron",
        2,
        "vllm",
        4,
    )
    verdicts = {entry.key: entry.verdict for entry in account}
    assert [key for key in verdicts if verdicts[key] != "mapped"] == [
        "train_iters",
        "padding_free",
        "rollout.temperature",
    ]
    assert len(verdicts) == 17 and as_yaml(load_config(yaml.safe_load(as_yaml(config)))) == as_yaml(config)


def test_distillation():
    replicas = ["teacher.gpus=2", "teacher.vllm_engine_kwargs={max_logprobs: 64}", "teacher.model=a/t"]
    config = load_config("s.yaml", ["rlhf_type=gkd", "gkd_logits_topk=64", *replicas])
    assert config.batch.model_dump() == {"prompts": 64, "samples": 1, "updates": 4} and not config.rewards
    assert (config.algorithm.beta, config.algorithm.on_policy, config.algorithm.renormalize) == (0.5, 0.5, True)
    assert (config.teacher.model, config.teacher.devices, config.teacher.top_k, config.teacher.args) == (
        "a/t",
        2,
        64,
        {},
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["loss_type=cispo", "epsilon_high=5"], {"loss": "cispo", "cap": 5, "average": "token"}),
        (["importance_sampling_level=sequence", "epsilon=3e-4"], {"loss": "gspo", "clip_low": 3e-4, "clip_high": 3e-4}),
        (["loss_type=dr_grpo", "scale_rewards=none"], {"advantage": "dr_grpo", "average": "constant"}),
        (["rollout_importance_sampling_mode=sequence_mask"], {"correction": "mask", "correction_level": "geometric"}),
        (["reward_funcs=[format, soft_overlong]", "soft_cache_length=64"], {"overlong_buffer": 64}),
        (["teacher_model=a/t", "reward_funcs=[]", "num_generations=1", "beta=0"], {"teacher_weight": 1, "kl": 0}),
    ],
)
def test_algorithms(overrides, expected):
    assert load_config("s.yaml", overrides).algorithm.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (1, 1, 1)),
        (["sleep_level=0"], (1, 1, 0)),
        (["vllm_data_parallel_size=4", "sleep_level=2"], (1, 4, 2)),
        (["vllm_data_parallel_size=2", "vllm_tensor_parallel_size=2"], (2, 2, 1)),
        (["vllm_data_parallel_size=2", "vllm_tensor_parallel_size=2", "train.gpus=2", "rollout.gpus=2"], (2, 1, 1)),
        (["vllm_data_parallel_size=4", "rollout.engine=builtin"], (1, 1, 1)),
    ],
)
def test_the_engines_degrees_and_sleep(overrides, expected):
    rollout = load_config("s.yaml", overrides).rollout
    assert (rollout.tensor, rollout.data, rollout.sleep_level) == expected


def test_multi_turn_configs_convert_with_or_without_rewards():
    gym = ["external_plugins=lake.py", "multi_turn_scheduler=gym_scheduler", "gym_env=lake", "max_turns=10"]
    config, account = load_with_account("s.yaml", [*gym, "use_gym_env=true", "reward_funcs=null"])
    args = {"plugins": ["lake.py"], "scheduler": "gym_scheduler", "env": "lake", "max_turns": 10, "tokenizer": "a/b"}
    assert (config.environment.name, config.environment.args) == ("swift", args | {"reward_weight": 1})
    assert config.rewarded and not config.rewards and config.episode.turns == 10
    assert {it.verdict for it in account if re.search("gym|turn|plugins", it.key)} == {"mapped"}
    assert load_config(yaml.safe_load(as_yaml(config))).environment == config.environment
    weighted = load_config("s.yaml", [*gym, "reward_weights=[2, 3]"])
    assert (weighted.rewards[0].weight, weighted.environment.args["reward_weight"]) == (2, 3)
    tips = ["multi_turn_scheduler=math_tip_trick", "teacher_model=a/t", "reward_funcs=null", "num_generations=1"]
    for kind in ("gkd", "grpo"):
        taught = load_config("s.yaml", [*tips, f"rlhf_type={kind}"])
        assert taught.environment.args["scheduler"] == "math_tip_trick" and not taught.rewarded


def test_images():
    config = load_config("s.yaml", ["max_pixels=602112", "freeze_vit=true", "freeze_llm=false"])
    assert (config.data.image, config.train.vision) == ({"max_pixels": 602112}, "frozen")
    thawed = ["freeze_vit=false", "freeze_aligner=false"]
    train = load_config("s.yaml", thawed).train
    assert (train.vision, train.backend, train.tensor) == ("train", "torch", 2)
    with pytest.raises(InputError, match="vision is train, but on Megatron the tower is frozen"):
        load_config("s.yaml", [*thawed, "pipeline_model_parallel_size=2"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("freeze_aligner: false", "freeze_vit and freeze_aligner must agree"),
        ("freeze_llm: true", "the text model always trains"),
        ("multi_turn_scheduler: mine", "`mine` is in no external_plugins"),
        ("loss_type: fipo", "the losses here are"),
        ("advantage_estimator: rloo", "rloo with none"),
        ("lora_dropout: 0.05", "dropout is always off"),
        ("system: absent.txt", "there is no file absent.txt"),
        ("temprature: 1", "Did you mean `temperature`"),
    ],
)
def test_an_unsupported_key_stops_training_but_not_converting(line, message):
    Path("s.yaml").write_text(GRPO + line)
    key = line.partition(":")[0]
    with pytest.raises(InputError, match=rf"s.yaml:14: {key} is unsupported: .*{message}"):
        load_config("s.yaml")
    assert [it.key for it in load_with_account("s.yaml")[1] if it.verdict == "unsupported"] == [key]
    assert load_config("s.yaml", [f"{key}=null"]).model == "a/b"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_generations=5", "does not divide a rollout's 64"),
        ("top_p=2", r"\(top_p\): sampling.top_p"),
        ("top_k=x", "top_k"),
    ],
)
def test_errors_name_its_keys(override, message):
    with pytest.raises(InputError, match=message):
        load_config("s.yaml", [override])


def test_it_trains_with_a_plugin_once_it_is_made_tiny(base_config):
    Path("plugin.py").write_text(PLUGIN.replace("self.args.top * (text == gold)", "len(text)"))
    Path("s.yaml").write_text(GRPO.replace("accuracy", "[same, format]\nexternal_plugins: plugin.py\nreport_to: none"))
    small = ["train.devices=1", "rollout.devices=1", "rollout.engine=builtin", "steps=2", "sampling.stop_ids=[3,4,5,6]"]
    Path("plugin.py").write_text(Path("plugin.py").read_text().replace('assert kwargs["is_', '# "'))
    data = [f"model={base_config['model']}", f"dataset={base_config['data']['train']}", "max_completion_length=6"]
    lines = treadle.train("s.yaml", [*small, *data]).metrics
    assert [line["step"] for line in lines] == [1, 2] and all(it["rewards/same"] > 0 < it["grad_norm"] for it in lines)


values = st.sampled_from([0, -1, 3, 0.5, "x", "", True, [], ["a", 1], {"a": "b"}, "gkd", "1e-6", [[1]]])


@given(st.dictionaries(st.sampled_from([*DEFAULTS, *ONLY, "train", "teacher"]), values, max_size=3))
def test_any_values_convert_or_are_refused(changes):
    try:
        account = load_with_account(yaml.safe_load(GRPO) | changes)[1]
    except InputError:
        return
    assert {key for key in changes if key not in ("train", "teacher")} <= {entry.key for entry in account}


OFFLINE = {"model": "a/b", "dataset": "a/c", "num_train_epochs": 1, "max_length": 512}


def test_sft_has_no_rlhf_type_and_may_use_the_keys_of_transformers_trainer():
    keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "learning_rate": "3e-4"}
    keys |= {"warmup_ratio": 0.05, "torch_dtype": "bfloat16", "train_type": "lora", "deepspeed": "zero2"}
    config = load_config(OFFLINE | keys | {"split_dataset_ratio": 0.01, "eval_steps": 50}, ["train.devices=2"])
    assert (config.algorithm.name, config.batch.prompts, config.data.max_length) == ("sft", 32, 512)
    assert (config.optimizer.lr, config.optimizer.warmup, config.train.lora.rank) == (3e-4, 0.05, 8)
    assert (config.precision, config.data.holdout, config.eval.every) == ("bf16", 0.01, 50)
    halves = [{"fp16": True, "bf16": False}, {"torch_dtype": "float16"}, {"fp16": False}]
    assert [load_config(OFFLINE | it).precision for it in halves] == ["fp16", "fp16", "auto"]
    with pytest.raises(InputError, match="loss_scale is unsupported"):
        load_config(OFFLINE | {"loss_scale": "last_round"})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"rlhf_type": "dpo", "rpo_alpha": 0.1}, {"name": "dpo", "loss": "sigmoid", "beta": 0.1, "sft_weight": 0.1}),
        ({"rlhf_type": "dpo", "loss_type": "ipo", "beta": 0.3}, {"loss": "ipo", "beta": 0.3, "sft_weight": 0}),
        ({"rlhf_type": "simpo"}, {"name": "dpo", "loss": "simpo", "beta": 2, "margin": 1, "sft_weight": 1}),
        ({"rlhf_type": "rm"}, {"name": "reward_model"}),
        ({"rlhf_type": "ppo", "reward_model": "a/r", "lam": 0.9}, {"name": "ppo", "kl": 0.05, "lam": 0.9, "epochs": 4}),
    ],
)
def test_preferences_and_ppo(keys, expected):
    assert load_config(OFFLINE | keys).algorithm.model_dump(include=set(expected)) == expected


def test_a_reference_on_devices_of_its_own():
    roles = {"train": {"gpus": 4}, "ref": {"gpus": 4}, "colocate_groups": [["train", "ref"]]}
    config = load_config(OFFLINE | roles | {"rlhf_type": "dpo", "ref_model": "a/r"})
    assert config.pools[0] == ("train", "reference") and config.scorers["reference"].model == "a/r"
