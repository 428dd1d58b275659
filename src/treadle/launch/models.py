"""Checks the models against each other and against the config, without their weights."""

import torch

from treadle.algorithms.models import Teacher
from treadle.config import Config
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.loading import empty_model
from treadle.model.routing import routers
from treadle.model.source import ModelSource, find_model
from treadle.protocols import Scorer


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
