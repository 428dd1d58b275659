"""Checks the models against each other, the config and its degrees of parallelism, without their weights."""

import math
from importlib import metadata

import torch
from packaging.version import Version

from treadle.algorithms.models import Teacher
from treadle.compat.transformers import expert_plan, routers, tensor_plan
from treadle.config import Config
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.loading import empty_model
from treadle.model.source import ModelSource, find_model
from treadle.protocols import Scorer
from treadle.trainer.megatron.families import family_of


def check_model(config: Config, source: ModelSource) -> dict[str, bytes] | None:
    """Returns the description of the adapter, if there is to be one."""
    replay, adapters = config.algorithm.router_replay, config.train.lora
    if replay == "none" and not adapters:
        return None
    model = empty_model(source, torch.float32)
    if replay != "none" and not routers(model):
        raise InputError(
            f"algorithm.router_replay is {replay}, but {config.model} is dense: no router of experts was found."
        )
    if not adapters:
        return None
    if config.train.backend == "torch":
        lora.check_installed()
    tensors = [lora.factor_names(f"{layer}.weight")[0] for layer in lora.targets(model, adapters)]
    return lora.adapter_config(config.portable.model, adapters, tensors)


def find_teacher(config: Config, student: ModelSource, needs_tokenizer: bool = True) -> ModelSource | None:
    if config.teacher is None:
        return None
    try:
        teacher = find_model(config.teacher.model, config.trust_remote_code, needs_tokenizer)
    except InputError as error:
        raise InputError(f"teacher.{error}") from None
    if student.estimates_tokens or teacher.estimates_tokens:
        return teacher
    ours, theirs = ({index: token for token, index in it.tokenizer.get_vocab().items()} for it in (student, teacher))
    # Either may have added tokens of its own at the end, as a chat model does to its base.
    common = min(len(ours), len(theirs))
    added = {*student.tokenizer.added_tokens_decoder, *teacher.tokenizer.added_tokens_decoder}
    for index in sorted(ours.keys() | theirs.keys()):
        if ours.get(index) != theirs.get(index) and (index < common or index not in added):
            raise InputError(
                f"teacher.model: {config.teacher.model} has another token map than {config.model}. Its id {index} is "
                f"{theirs.get(index)!r}, and the student's is {ours.get(index)!r}. Use a teacher of the same family."
            )
    return teacher


def as_teacher(
    scorer: Scorer | None, config: Config, student: ModelSource, teacher: ModelSource | None
) -> Teacher | None:
    if not (scorer and config.teacher and teacher):
        return None
    inside, widths = not config.teacher.workers, (teacher.config.vocab_size, student.config.vocab_size)
    return Teacher(scorer, inside, config.teacher.top_k, *widths)


MEGATRON = (Version("0.16"), Version("0.22"))  # From, and up to.


def check_degrees(config: Config, source: ModelSource, teacher: ModelSource | None) -> None:
    models = {"model": source}
    if teacher and "teacher" not in config.roles:
        models["teacher.model"] = teacher
    for key, model in models.items():
        _check_trainer(config, key, model)
    if "rollout" in config.roles:
        check_engine(config, source)
    if teacher and config.teacher and "teacher" in config.roles:
        _divides(
            "teacher.tensor",
            config.teacher.tensor,
            "teacher.model",
            {"attention heads": teacher.config.num_attention_heads},
        )


def check_megatron(config: Config) -> None:
    if config.train.backend == "megatron":
        try:
            found = f"version {(version := Version(metadata.version('megatron-core')))} is installed"
        except metadata.PackageNotFoundError:
            version, found = Version("0"), "it is not installed"
        if not MEGATRON[0] <= version < MEGATRON[1]:
            raise InputError(
                f"train.backend needs megatron-core 0.16 to 0.21, but {found}. Install Treadle's `megatron` extra."
            )


def check_engine(config: Config, source: ModelSource) -> None:
    if (degree := config.rollout.tensor) > 1 and "rollout" in config.servers:
        _divides("rollout.tensor", degree, "model", {"attention heads": source.config.num_attention_heads})
    elif degree > 1:
        _check_plan("rollout.tensor", "model", source)
        _divides("rollout.tensor", degree, "model", _by_tensor(source) | _experts(source))


def _check_trainer(config: Config, key: str, model: ModelSource) -> None:
    train, shape = config.train, model.config
    if train.backend == "megatron":
        family_of(shape, key)
        _divides("train.pipeline", train.pipeline, key, {"layers": shape.num_hidden_layers})
    elif train.tensor > 1:
        _check_plan("train.tensor", key, model)
    if train.tensor > 1:
        _divides("train.tensor", train.tensor, key, _by_tensor(model))
    if train.context > 1:
        _divides(
            "train.context",
            train.context,
            key,
            {"attention heads on a rank": shape.num_attention_heads // train.tensor},
        )
    if train.expert > 1 and (key == "model" or _experts(model)):
        if not _experts(model) or (train.backend == "torch" and not expert_plan(empty_model(model, torch.float32))):
            raise InputError(f"train.expert is {train.expert}, but {key} has no experts that can be spread. Use 1.")
        _divides("train.expert", train.expert, key, _experts(model))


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
