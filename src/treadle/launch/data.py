"""Reads a run's training and held-out prompts."""

import math
from dataclasses import dataclass

from treadle.chat.codec import Codec
from treadle.config import Config
from treadle.config.data import HOLDOUT
from treadle.config.schema import SamplingConfig
from treadle.data.prompts import Reader, TrainingSet, split
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING
from treadle.errors import InputError
from treadle.model.source import ModelSource
from treadle.records import Prompt

DEFAULT_STEPS = 100
SERVER_MARGIN = 8  # Tokens at the end of the context that a server keeps for itself.


@dataclass(frozen=True)
class Data:
    train: TrainingSet | None  # None for an evaluation.
    held_out: dict[str, list[Prompt]]
    longest: int  # The most tokens in any prompt and its completion.
    steps: int

    @property
    def sets(self) -> list[list[Prompt]]:
        """The prompts that have been read so far."""
        return [*([self.train.checked] if self.train else ()), *self.held_out.values()]


def read_data(config: Config, source: ModelSource, codec: Codec, context: int | None, training: bool = True) -> Data:
    def reader(rows: Rows, section: str, sampling: SamplingConfig) -> Reader:
        responds = config.algorithm.on_policy < 1 if section == "sampling" else config.algorithm.on_policy == 0
        return Reader(
            rows,
            config.data,
            codec,
            _room(source, context, section, sampling),
            sampling.max_tokens,
            teacher_prompt=config.teacher is not None,
            may_lack_prompt=config.door in ("agent", "environment"),
            response_ends=source.stop_ids if responds else None,
        )

    train, sets, lengths = None, {}, []
    if training or config.data.holdout:
        kept, held = split(rows := Rows(config.data.train_sources, config.data, TRAINING), config.data)
        sets = {HOLDOUT: (rows, held)} if len(held) else {}
    for name, sources in config.data.eval_sources.items():
        sets[name] = (others := Rows(sources, config.data, HELD_OUT), others.chosen)
    held_out = {}
    for name in config.data.eval_sets:
        held_out[name] = (read := reader(sets[name][0], "eval", config.evaluation)).all(sets[name][1])
        lengths.append(max(map(read.needed, held_out[name])) + read.max_tokens)
    steps = config.steps or DEFAULT_STEPS
    if training:
        train = TrainingSet(reader(rows, "sampling", config.sampling), kept, held_out[HOLDOUT] if len(held) else ())
        lengths.append(train.longest + config.sampling.max_tokens)
        if config.epochs:
            steps = math.ceil(round(config.epochs * len(train) / config.batch.prompts, 9))
    return Data(train, held_out, max(lengths), steps)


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
