"""Reads and checks all that the user supplied, short of the model's weights."""

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import dataclass

from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.registry import make_algorithm
from treadle.chat.codec import Codec
from treadle.config import Config
from treadle.config.schema import SamplingConfig
from treadle.data.prompts import Extras, fingerprint, load_prompts
from treadle.errors import InputError
from treadle.launch.degrees import check_degrees, check_megatron
from treadle.launch.gateway import Front, check_front
from treadle.launch.models import check_model, find_teacher
from treadle.launch.servers import check_servers
from treadle.model.source import ModelSource, find_model
from treadle.records import Prompt
from treadle.rewards.grader import RewardGrader

log = logging.getLogger(__name__)

DEFAULT_STEPS = 100
SERVER_MARGIN = 8  # Tokens at the end of the context that a server keeps for itself.


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    teacher: ModelSource | None
    adapter: dict[str, bytes] | None  # The files of a LoRA run's `adapter/`, less the weights.
    algorithm: Algorithm
    codec: Codec
    grader: RewardGrader
    front: Front | None
    train: list[Prompt]
    held_out: dict[str, list[Prompt]]
    longest: int  # The most tokens in any prompt and its completion.
    steps: int
    fingerprint: str  # Of the training data.


def read_inputs(config: Config, stack: ExitStack, training: bool = True) -> Inputs:
    algorithm = make_algorithm(config)
    source = find_model(config.model, config.trust_remote_code)
    teacher, adapter = find_teacher(config, source), check_model(config, source)
    if training:
        check_servers(config)
        check_megatron(config)
        check_degrees(config, source, teacher)
    codec = Codec(source.tokenizer, config.data)
    grader = stack.enter_context(closing(RewardGrader(config.rewards, codec, config.sampling.max_tokens)))
    grader.start()
    if config.rewards and not config.algorithm.on_policy:
        log.warning("The rewards are never called: with algorithm.on_policy 0, nothing is sampled.")
    context, serves = usable_context(config, source, teacher), config.door or config.gateway.port is not None
    front = check_front(config, source, codec, context, stack) if serves else None
    lengths = [front.longest] if front else []

    def load(file: str, section: str, sampling: SamplingConfig) -> list[Prompt]:
        responds = config.algorithm.on_policy < 1 if section == "sampling" else config.algorithm.on_policy == 0
        extras = Extras(
            teacher is not None,
            config.door in ("agent", "environment"),
            source.stop_ids if responds else None,
            sampling.max_tokens,
        )
        prompts = load_prompts(file, config.data, codec, _room(source, context, section, sampling), extras)
        grader.check(prompts)
        lengths.extend(
            max(len(p.ids), len(p.teacher_ids or ())) + max(len(p.response), sampling.max_tokens) for p in prompts
        )
        return prompts

    train = load(config.data.train, "sampling", config.sampling) if training else []
    held_out = {name: load(file, "eval", config.evaluation) for name, file in config.data.eval_files.items()}
    steps = config.steps or DEFAULT_STEPS
    if config.epochs:
        steps = math.ceil(round(config.epochs * len(train) / config.batch.prompts, 9))
    return Inputs(
        source,
        teacher,
        adapter,
        algorithm,
        codec,
        grader,
        front,
        train,
        held_out,
        max(lengths),
        steps,
        fingerprint(train),
    )


def usable_context(config: Config, *models: ModelSource | None) -> int | None:
    contexts = [model.context for model in models if model and model.context]
    return min(contexts) - (SERVER_MARGIN if config.servers else 0) if contexts else None


def _room(source: ModelSource, context: int | None, section: str, sampling: SamplingConfig) -> int | None:
    """What the context leaves for a prompt."""
    if (highest := max(sampling.stop_ids, default=0)) >= (vocabulary := source.config.vocab_size):
        raise InputError(f"{section}.stop_ids has {highest}, but the model's ids end at {vocabulary - 1}.")
    if context is None:
        return None
    if sampling.max_tokens >= context:
        raise InputError(
            f"{section}.max_tokens is {sampling.max_tokens}, which leaves no room for a prompt "
            f"in the model's context of {context} tokens."
        )
    return context - sampling.max_tokens
