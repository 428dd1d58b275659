"""The flags and requests that servers are given. No server runs."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.engines import real
from tests.engines.test_contract import SHORT
from treadle import InputError
from treadle.config import load_config
from treadle.engines.servers.api import Launch
from treadle.engines.servers.process import check_args, with_args
from treadle.engines.servers.server import SERVER_APIS
from treadle.launch.checks import check_engine
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.model.loading import find_model

TWO_RANKS = ["rollout.devices=2", "rollout.data=2", "colocate=[]"]


def configured(folder, engine, *overrides, family="llama"):
    config = {"model": tiny.save_model(folder, family), "data": {"train": "unread"}, "rewards": "f1"}
    config = load_config(config, [f"rollout.engine={engine}", *overrides])
    return config, find_model(config.model)


def api_on_a_gpu(config, source, post=None):
    launch = Launch(engine_spec(config, "rollout", Lengths(100, 100), True), source, "bfloat16", cuda=True)
    return SERVER_APIS[config.rollout.engine](SimpleNamespace(key="key", post=post), launch)


@pytest.mark.parametrize(("engine", "no_top_k", "limit"), [("sglang", -1, "max_new_tokens"), ("vllm", 0, "max_tokens")])
def test_a_request_leaves_nothing_to_a_models_sampling_defaults(tmp_path, engine, no_top_k, limit):
    used = {limit: 2, **real.SAMPLING_DEFAULTS}

    async def post(route, body):
        used.update(body["sampling_params"])
        raise ConnectionError

    with contextlib.suppress(ConnectionError):
        asyncio.run(api_on_a_gpu(*configured(tmp_path, engine), post).generate("name", SHORT))
    neutral = {"top_k": no_top_k, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
    assert (neutral | {"temperature": SHORT.temperature, limit: SHORT.max_tokens}).items() <= used.items()


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, {"head_dtype": "float32"}),
        ({"hf_overrides": {"rope": {"base_n": 9}}}, {"head_dtype": "float32", "rope": {"base_n": 9}}),
        ({"--hf-overrides": '{"rope": {"base_n": 9}}'}, {"head_dtype": "float32", "rope": {"base_n": 9}}),
        (
            {"hf_overrides.rope.base_n": 9, "hf_overrides.rope.kind": "yarn"},
            {"head_dtype": "float32", "rope": {"base_n": 9, "kind": "yarn"}},
        ),
        ({"hf_overrides": {"head_dtype": "model"}}, {"head_dtype": "model"}),
        ({"hf_overrides": None}, None),
    ],
)
def test_a_users_hf_overrides_are_added_to_ours(tmp_path, args, expected):
    ours = api_on_a_gpu(*configured(tmp_path, "vllm")).flags(tmp_path)
    assert with_args(ours, args) == ours | {"hf-overrides": expected}


def test_only_the_flag_of_a_dotted_key_is_respelled():
    assert with_args({}, {"compilation_config.cudagraph_mode": "NONE"}) == {"compilation-config.cudagraph_mode": "NONE"}
    with pytest.raises(InputError, match="is set by Treadle"):
        check_args("rollout", SERVER_APIS["vllm"], {"weight_transfer_config.backend": "nccl"})


def test_data_parallel_vllm_has_one_api_server(tmp_path):
    flags = api_on_a_gpu(*configured(tmp_path, "vllm", *TWO_RANKS)).flags(tmp_path)
    assert (flags["data-parallel-size"], flags["api-server-count"]) == (2, 1)


@pytest.mark.parametrize(
    ("engine", "family", "refused"),
    [
        ("sglang", "llama", True),
        ("sglang", "qwen2", True),
        ("sglang", "mixtral", True),
        ("sglang", "qwen3", False),
        ("sglang", "qwen3_moe", False),
        ("vllm", "llama", False),
    ],
)
def test_sglangs_data_parallelism_needs_a_model_that_has_it(tmp_path, engine, family, refused):
    config, source = configured(tmp_path, engine, *TWO_RANKS, family=family)
    refusal = pytest.raises(InputError, match=f"rollout.data is 2, but SGLang has no .* for {family}.* Use 1")
    with refusal if refused else contextlib.nullcontext():
        check_engine(config, config.role_table["rollout"], source)
