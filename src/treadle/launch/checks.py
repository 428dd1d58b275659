"""Checks the models against each other, the config and its degrees of parallelism, without their weights."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

from treadle.compat.torch import FSDP_SHARDS_BYTES
from treadle.compat.transformers import expert_plan, routers, tensor_plan
from treadle.config import Config
from treadle.config.roles import Role, TrainConfig
from treadle.engines.servers.installed import SGLANG_DATA_PARALLEL, check_client, check_images, check_installed
from treadle.errors import InputError
from treadle.model import lora, quantize
from treadle.model.loading import ModelSource, decoder_path, empty_model, find_model
from treadle.model.score_head import SCORE
from treadle.trainer.megatron.families import check_family


def check_model(config: Config, source: ModelSource, others: Mapping[str, ModelSource] = {}) -> dict[str, bytes] | None:
    """Returns the description of the policy's adapter, if there is to be one."""
    replay = config.algorithm.router_replay
    if replay != "none" and not routers(empty_model(source, torch.float32)):
        raise InputError(
            f"algorithm.router_replay is {replay}, but {config.model} is dense: no router of experts was found."
        )
    if source.scalar and not source.classifier:
        raise InputError(f"model: transformers has no sequence classifier for {source.config.model_type} to export.")
    weights, *_ = (_adapted(config, role, others.get(role.name, source)) for role in config.roles_that("trains"))
    if not config.train.lora:
        return None
    tensors = [lora.factor_names(weight)[0] for weight in weights] + [SCORE] * source.scalar
    return lora.adapter_config(config.portable.trainer.model, config.train.lora, tensors, decoder_path(source))


def _adapted(config: Config, role: Role, source: ModelSource) -> list[str]:
    """The weights that get adapters, once the role's keys have been checked against its model."""
    train = role.section
    assert isinstance(train, TrainConfig)
    if train.trains_tower and not source.whole:
        raise InputError(f"{role.key}.vision is train, but {source.name} has no vision tower that Treadle can use.")
    if not train.lora:
        return []
    if train.backend == "torch":
        lora.check_installed()
    weights = lora.targets(empty_model(source, torch.float32), train.lora, train.trains_tower)
    if any(map(lora.is_fused, weights)):
        _check_expert_adapters(train)
    if train.quantize:
        _check_quantize(config, train)
    return weights


def _check_expert_adapters(train: TrainConfig) -> None:
    clashes = {
        "train.backend: megatron": train.backend == "megatron",
        "train.expert above 1": train.expert > 1,
        "train.compile": train.compile is True,
    }
    for what, asked in clashes.items():
        if asked:
            raise InputError(f"train.lora.targets names experts, which does not work with {what}. Leave one out.")


def _check_quantize(config: Config, train: TrainConfig) -> None:
    quantize.check_installed()
    if train.devices > 1 and not FSDP_SHARDS_BYTES:
        raise InputError("train.quantize on several devices needs torch 2.13 or later. Use that, or train.devices=1.")
    for role in config.roles_that("scores") if config.train.quantize else ():
        if role.model == config.trainer.model and role.section.workers:
            raise InputError(
                f"{role.key} is the base that train.quantize rounds, but its replicas would score the unrounded one. "
                "Leave its `devices` out: inside the trainer it takes no memory."
            )


def find_scorers(config: Config, policy: ModelSource, needs_tokenizer: bool = True) -> dict[str, ModelSource]:
    """The model of each role that scores, and of each that trains beside the policy."""
    sources = {}
    for role in (*config.roles_that("scores"), *config.roles_that("trains")[1:]):
        try:
            own = role.model != config.trainer.model
            sources[role.name] = find_model(role.model, config.trust_remote_code, needs_tokenizer) if own else policy
        except InputError as error:
            raise InputError(f"{role.key}.{error}") from None
        if role.scalar != sources[role.name].scalar:
            sources[role.name] = replace(sources[role.name], scalar=role.scalar)
        if own and not (policy.estimates_tokens or sources[role.name].estimates_tokens):
            _check_tokens(role, sources[role.name].tokenizer, policy)
    return sources


def _check_tokens(role: Role, tokenizer: Any, policy: ModelSource) -> None:
    ours = {index: token for token, index in policy.tokenizer.get_vocab().items()}
    theirs = {index: token for token, index in tokenizer.get_vocab().items()}
    # Either may have added tokens of its own at the end, as a chat model does to its base.
    common = min(len(ours), len(theirs))
    added = {*policy.tokenizer.added_tokens_decoder, *tokenizer.added_tokens_decoder}
    for index in sorted(ours.keys() | theirs.keys()):
        if ours.get(index) != theirs.get(index) and (index < common or index not in added):
            raise InputError(
                f"{role.model_key}: {role.model} has another token map than {policy.name}. Its id {index} is "
                f"{theirs.get(index)!r}, and the policy's is {ours.get(index)!r}. Use a model of the same family."
            )


def check_readers(config: Config, policy: ModelSource, scorers: Mapping[str, ModelSource]) -> None:
    """For data with images: every role must take the policy's image tokens and pixel values."""
    for name, scorer in scorers.items():
        if _reading(scorer) != _reading(policy):
            raise InputError(
                f"{config.role_table[name].model_key}: {scorer.name} does not read images as {policy.name} does. "
                "Use a model of the same family."
            )
    for name, server in config.servers.items():  # What depends on the device is checked where the server starts.
        check_images(config.role_table[name].key, server, scorers.get(name, policy).whole.model_type, cuda=True)


def _reading(model: ModelSource) -> list[object]:
    reader = model.image_reader({})
    settings = reader.settings if reader else {}
    keys = ("image_processor_type", "patch_size", "merge_size", "max_image_size", "image_mean", "image_std")
    return [settings.get(key) for key in keys]


def check_servers(config: Config, names: Container[str]) -> None:
    """Of those roles."""
    for name, section in config.servers.items():
        if name in names:
            key = config.role_table[name].key
            check_client(key)
            from treadle.engines.servers.fleet import listed_urls
            from treadle.engines.servers.process import check_args
            from treadle.engines.servers.server import SERVER_APIS

            check_args(key, SERVER_APIS[section.engine], section.args)
            if section.fleet:
                listed_urls(section.fleet)
            if not (section.urls or config.joins_a_cluster):  # There, the engine may be on the other nodes alone.
                check_installed(key, section)


MEGATRON = (Version("0.16"), Version("0.22"))  # From, and up to.


def check_degrees(config: Config, source: ModelSource, scorers: Mapping[str, ModelSource]) -> None:
    for role in config.role_table.values():
        model = scorers.get(role.name, source)
        if role.kind == "trains" or not role.section.workers:
            host = role if role.kind == "trains" else config.trainer
            _check_trainer(host, role.model_key, model)
        elif role.kind != "grades":
            check_engine(config, role, model)
        if role.kind == "generates" and role.name in config.servers and role.owns_devices and model.quantization:
            raise InputError(
                f"model: {model.name} ships in {model.quantization}, which a server would keep, so it could not take "
                f"the trained weights. Use {role.key}.engine: builtin, or the model's unquantised release."
            )


def check_megatron(config: Config) -> None:
    if config.train.backend != "megatron":
        return
    try:
        version = Version(metadata.version("megatron-core"))
        found = f"version {version} is installed"
    except metadata.PackageNotFoundError:
        version, found = Version("0"), "it is not installed"
    if not MEGATRON[0] <= version < MEGATRON[1]:
        raise InputError(
            f"train.backend needs megatron-core 0.16 to 0.21, but {found}. Install Treadle's `megatron` extra."
        )


def check_engine(config: Config, role: Role, model: ModelSource) -> None:
    key, degree = f"{role.key}.tensor", role.section.tensor
    server, family = config.servers.get(role.name), model.config.model_type
    if not server:
        model.check_loadable(role.model_key)
    if server and server.engine == "sglang" and server.data > 1 and family not in SGLANG_DATA_PARALLEL:
        raise InputError(
            f"{role.key}.data is {server.data}, but SGLang has no data-parallel attention for {family} models. "
            "Use 1: the same devices then run more servers."
        )
    if degree > 1 and server:
        _divides(key, degree, role.model_key, {"attention heads": model.config.num_attention_heads})
    elif degree > 1:
        _check_plan(key, role.model_key, model)
        _divides(key, degree, role.model_key, _by_tensor(model) | _experts(model))


def _check_trainer(role: Role, key: str, model: ModelSource) -> None:
    train, shape = role.section, model.config
    assert isinstance(train, TrainConfig)
    model.check_loadable(key)
    if train.backend == "megatron" and model.quantization:
        raise InputError(
            f"{key}: {model.name} ships in {model.quantization}, which only train.backend: torch dequantises. "
            "Use that, or the model's unquantised release."
        )
    if train.backend == "megatron":
        check_family(shape, train, key)
        _divides("train.pipeline", train.pipeline, key, {"layers": shape.num_hidden_layers})
    elif train.tensor > 1:
        _check_plan(f"{role.key}.tensor", key, model)
    if train.tensor > 1:
        _divides(f"{role.key}.tensor", train.tensor, key, _by_tensor(model))
    if train.context > 1:
        _divides(
            f"{role.key}.context",
            train.context,
            key,
            {"attention heads on a rank": shape.num_attention_heads // train.tensor},
        )
    if train.expert > 1 and (key == "model" or _experts(model)):
        if not _experts(model) or (train.backend == "torch" and not expert_plan(empty_model(model, torch.float32))):
            raise InputError(
                f"{role.key}.expert is {train.expert}, but {key} has no experts that can be spread. Use 1."
            )
        _divides(f"{role.key}.expert", train.expert, key, _experts(model))


def _check_plan(degree: str, key: str, model: ModelSource) -> None:
    if not tensor_plan(empty_model(model, torch.float32)):
        raise InputError(
            f"{degree} is above 1, but transformers has no plan that Treadle can follow for this {key}. Use 1."
        )


def _by_tensor(model: ModelSource) -> dict[str, int]:
    names = {
        "attention heads": "num_attention_heads",
        "key-value heads": "num_key_value_heads",
        "MLP units": "intermediate_size",
    }
    return {what: count for what, name in names.items() if isinstance(count := getattr(model.config, name, None), int)}


def _experts(model: ModelSource) -> dict[str, int]:
    counts = (getattr(model.config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    return {"experts": count} if (count := next(filter(None, counts), None)) else {}


def _divides(name: str, degree: int, key: str, counts: dict[str, int]) -> None:
    for what, count in counts.items():
        if count % degree:
            common = math.gcd(*counts.values())
            fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise InputError(f"{name} is {degree}, but the {key} has {count} {what}. Use one of: {fitting}.")
