import itertools
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from treadle import Config, InputError
from treadle.config import load_config

BASE = "model: m\ndata:\n  train: t.jsonl\nrewards: [math]\n"
MINIMAL = yaml.safe_load(BASE)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, *overrides, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", overrides)


def test_numbers_without_a_point_are_numbers():
    config = load(BASE + "optimizer: {lr: 1e-6}\n", "optimizer.eps=2E-5", "data.template.x=1e3")
    assert (config.optimizer.lr, config.optimizer.eps, config.data.template) == (1e-6, 2e-5, {"x": 1000.0})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((word, False) for word in ("no", "No", "off", "OFF", "false")),
        *((word, True) for word in ("yes", "on", "True")),
        *((word, word) for word in ("n", "y", "007", "0x1F", "0o7", "1:30", "2026-01-02", "-x", ".x", "1.2.3")),
        *(("1_000", 1000), ("-3", -3), (".5", 0.5), ("1.", 1.0), ("~", None), ("'no'", "no"), ("'1e3'", "1e3")),
        ("{<<: {a: 1, b: 2}, b: [3]}", {"a": 1, "b": [3]}),
    ],
)
def test_each_scalar_keeps_the_value_that_it_was_released_with(text, value):
    found = load(f"model: m\nrewards: math\ndata:\n  train: t\n  template:\n    x: {text}\n").data.template["x"]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_from_windows_reads_like_a_clean_one(encoding):
    text = BASE + "sampling:\n  stop: é\nbatch:\n  # prompts: 4\n"
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_overrides():
    config = load(
        BASE + "steps: 5\n",
        "steps=null",
        "epochs=2",
        "data.system=Answer: briefly # please",
        "data.eval={a: a.jsonl}",
        "data.eval.b=b.jsonl",
        "data.template.enable_thinking=false",
        "rewards=[f1, exact]",
        "rewards.1.weight=-0.5",
        "output_dir=2026-01-02",
        "model=007",
    )
    assert (config.steps, config.epochs, config.data.system) == (None, 2, "Answer: briefly # please")
    assert (config.output_dir, config.model) == ("2026-01-02", "007")
    assert config.data.eval == {"a": "a.jsonl", "b": "b.jsonl"}
    assert config.data.template == {"enable_thinking": False}
    assert [(reward.name, reward.weight) for reward in config.rewards] == [("f1", 1), ("exact", -0.5)]


def test_from_python_with_paths_and_functions():
    values = {"model": Path("m"), "data": {"train": Path("t"), "eval": {"a": Path("e")}}, "rewards": len}
    for source in (values, Config(**values)):
        config = load_config(source, ["data.system=s"])
        assert (config.model, config.data.eval, config.data.system) == ("m", {"a": "e"}, "s")
        assert config.rewards[0].name is len
    assert "system" not in values["data"]


def test_evaluation_inherits_sampling_but_for_the_temperature():
    evaluation = load(BASE + "sampling: {max_tokens: 9, top_k: 3, temperature: 2}\neval: {top_k: null}\n").evaluation
    assert (evaluation.max_tokens, evaluation.top_k, evaluation.temperature) == (9, None, 0)


def test_the_default_folder_is_named_after_the_file():
    assert load(BASE).output_dir == "runs/c"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("optimiser: {}", "c.yaml:5: optimiser is not a known key. Did you mean `optimizer`?"),
        ("batch:\n  prompts: 2\n  sample: 2", "c.yaml:7: batch.sample is not a known key. Did you mean `samples`?"),
        ("lr: 1", "c.yaml:5: lr is not a known key. Did you mean `optimizer.lr`?"),
        ("optimizer: {learning_rate: 1}", "c.yaml:5: optimizer.learning_rate is not a known key. The choices are: "),
        ("steps: many", "c.yaml:5: steps is 'many', but should be a valid integer."),
        ("steps: 1.5", "c.yaml:5: steps is 1.5, but should be a valid integer"),
        ("steps: true", "c.yaml:5: steps is True, but cannot be true or false."),
        ("batch: 8", "c.yaml:5: batch is 8, but should be a mapping of keys."),
        ("optimizer: {lr: .nan}", "optimizer.lr is nan, but should be a finite number."),
        ("train: {micro_batch_tokens: 0}", "train.micro_batch_tokens is 0, but should be greater than 0 or 'auto'."),
        ("model: again", 'c.yaml:5: this is not valid YAML: found duplicate key "model"'),
        ("batch:\n\tprompts: 1", "c.yaml:6: this is not valid YAML"),
        ("steps: 1\nepochs: 1", "c.yaml:6: epochs and steps are both set"),
        ("batch:\n  samples: 1", "c.yaml:6: batch.samples is 1"),
        ("batch: {updates: 65}", "c.yaml:5: batch.updates is 65, but a step has only 64 samples"),
        ("sampling: {temperature: 0}", "c.yaml:5: sampling.temperature is 0"),
        ("eval: {samples: 4}", "greedy samples are all the same"),
        ("eval: {every: 4}", "c.yaml:5: eval.every is set, but there is no data.eval"),
        ("rollout: {args: {a: 1}}", "is for a server"),
        ("train: {backend: jax}", "train.backend is 'jax', but should be 'torch'"),
    ],
)
def test_an_error_names_the_line_and_the_key(extra, message):
    with pytest.raises(InputError) as error:
        load(BASE + extra)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (BASE, "optimzer.lr=1", "the override optimzer.lr=1: optimzer is not a known key. Did you mean `optimizer`?"),
        (BASE, "rewards.0.wait=1", "rewards.0.wait is not a known key. Did you mean `weight`?"),
        (BASE, "rewards.3.weight=1", "item `3` of a list of 1"),
        (BASE, "steps", "`steps` is not an override"),
        (BASE, "rewards=[", "not valid YAML"),
        ("model: m\nrewards: [f1]", "seed=1", "c.yaml: data.train is missing."),
        (BASE, "data.train={a: 1}", "data.train is {'a': 1}, but should be a valid string or a list."),
        (BASE, "data.eval=[]", "data.eval is [], but should have at least 1 item, not 0."),
        (BASE, "sampling.stop=[[1]]", "sampling.stop.0 is [1], but should be a valid string."),
        ("", "seed=1", "c.yaml: a config is a mapping"),
    ],
)
def test_other_errors(text, override, message):
    with pytest.raises(InputError) as error:
        load(text, override)
    assert message in str(error.value)


def test_a_wrong_item_of_a_union_gets_one_line():
    with pytest.raises(InputError) as error:
        load_config(MINIMAL | {"data": {"train": "t", "eval": {"a": ["b", None]}}})
    assert str(error.value) == "data.eval.a.1 is None, but should be a valid string."


keys = st.sampled_from(["data", "train", "eval", "rewards", "name", "0", "batch", "steps", "optimizer", "betas", "x"])


@given(st.lists(keys, min_size=1, max_size=3), st.text("01.e-[]{}:, 'anul*&!", max_size=8))
def test_any_override_gives_a_config_or_an_input_error(key, value):
    try:
        assert isinstance(load_config(MINIMAL, [f"{'.'.join(key)}={value}"]), Config)
    except InputError as error:
        assert "pydantic" not in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: &a [1]\n" + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in itertools.pairwise("abcdefghij")),
            "20,000",
        ),
        ("a: &a [*a]", "20,000 values"),
        ("a: " + "[" * 5000, "limit of 64"),
        ("#" * 2_000_000, "limit of 1,048,576 characters"),
    ],
    ids=["aliases", "a loop", "depth", "size"],
)
def test_yaml_past_its_limits(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "c.yaml")


def test_an_override_of_the_length_replaces_the_files():
    config = load_config({"model": "m", "data": {"train": "t"}, "rewards": "f1", "epochs": 2}, ["steps=3"])
    assert (config.steps, config.epochs) == (3, None)
