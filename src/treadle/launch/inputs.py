"""Reads and checks all that the user supplied, short of the model's weights."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass

from treadle.chat.codec import Codec
from treadle.config import Config
from treadle.config.schema import SamplingConfig
from treadle.data.prompts import fingerprint, load_prompts
from treadle.errors import InputError
from treadle.model.source import ModelSource, find_model
from treadle.records import Prompt
from treadle.rewards.grader import RewardGrader

DEFAULT_STEPS = 100


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    codec: Codec
    grader: RewardGrader
    train: list[Prompt]
    held_out: dict[str, list[Prompt]]
    longest: int  # The most tokens in any prompt and its completion.
    steps: int
    fingerprint: str  # Of the training data.


def read_inputs(config: Config, stack: ExitStack, training: bool = True) -> Inputs:
    source = find_model(config.model, config.trust_remote_code)
    codec = Codec(source.tokenizer, config.data)
    grader = stack.enter_context(closing(RewardGrader(config.rewards, codec)))
    grader.start()
    lengths = []

    def load(file: str, section: str, sampling: SamplingConfig) -> list[Prompt]:
        prompts = load_prompts(file, config.data, codec, _room(source, section, sampling))
        grader.check(prompts)
        lengths.append(max(len(prompt.ids) for prompt in prompts) + sampling.max_tokens)
        return prompts

    train = load(config.data.train, "sampling", config.sampling) if training else []
    held_out = {name: load(file, "eval", config.evaluation) for name, file in config.data.eval_files.items()}
    steps = config.steps or DEFAULT_STEPS
    if config.epochs:
        steps = math.ceil(round(config.epochs * len(train) / config.batch.prompts, 9))
    return Inputs(source, codec, grader, train, held_out, max(lengths), steps, fingerprint(train))


def _room(source: ModelSource, section: str, sampling: SamplingConfig) -> int | None:
    """What the model's context leaves for a prompt."""
    if (highest := max(sampling.stop_ids, default=0)) >= (vocabulary := source.config.vocab_size):
        raise InputError(f"{section}.stop_ids has {highest}, but the model's ids end at {vocabulary - 1}.")
    if source.context is None:
        return None
    if sampling.max_tokens >= source.context:
        raise InputError(
            f"{section}.max_tokens is {sampling.max_tokens}, which leaves no room for a prompt "
            f"in the model's context of {source.context} tokens."
        )
    return source.context - sampling.max_tokens
