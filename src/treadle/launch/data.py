"""Reads the training data and the held-out sets, source by source."""

import functools
import math
from dataclasses import dataclass

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.config.data import HOLDOUT
from treadle.config.rollout import SamplingConfig
from treadle.config.tasks import Task
from treadle.data.mixture import Mixture
from treadle.data.prompts import PromptReader, TrainingSet, split
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING
from treadle.errors import InputError
from treadle.model.loading import ModelSource
from treadle.records import Prompt

DEFAULT_STEPS = 100


@dataclass(frozen=True)
class Data:
    train: Mixture | None  # None for an evaluation.
    reader: PromptReader | None  # For the rows that a user's loop supplies.
    held_out: dict[str, list[Prompt]]
    longest: int  # The most tokens in any prompt and its completion.
    steps: int

    @property
    def sets(self) -> list[list[Prompt]]:
        """The prompts that have been read so far."""
        return [*(it.checked for it in (self.train.sets if self.train else ())), *self.held_out.values()]


def read_data(
    config: Config, source: ModelSource, codec: ChatTokenizer, context: int | None, training: bool = True
) -> Data:
    reader = functools.partial(_reader, config, source, codec, context)
    trained, held_out, taken, lengths = [], {}, list[Prompt](), []
    for task in config.tasks.values():
        data, sets = config.data.of_source(task.name), {}
        if data.train and (training or data.holdout):
            rows = Rows(data.train_sources, data, TRAINING)
            kept, held = split(rows, data, f"{task.key or 'data.'}holdout")
            trained.append((task, rows, kept))
        for name, sources in data.eval_sources.items():
            others = Rows(sources, data, HELD_OUT)
            sets[name] = (others, others.chosen)
        if data.holdout:
            sets[task.name or HOLDOUT] = (rows, held)
        for name, (others, indices) in sets.items():
            read = reader(task, others, "eval")
            held_out[name] = read.all(indices)
            lengths.append(max(map(read.needed, held_out[name])) + read.max_tokens)
        taken += held_out[task.name or HOLDOUT] if data.holdout else []
    steps = config.steps or DEFAULT_STEPS
    if not training:
        return Data(None, None, held_out, max(lengths), steps)
    train = Mixture(
        [TrainingSet(reader(task, rows, "sampling"), kept, taken) for task, rows, kept in trained],
        [task.weight for task, _, _ in trained],
    )
    lengths += [it.longest + it.reader.max_tokens for it in train.sets]
    if config.epochs:
        steps = math.ceil(round(config.epochs * len(train) / config.batch.prompts, 9))
    return Data(train, reader(config.tasks[""], rows, "sampling"), held_out, max(lengths), steps)


def _reader(
    config: Config, source: ModelSource, codec: ChatTokenizer, context: int | None, task: Task, rows: Rows, section: str
) -> PromptReader:
    """`section` is `sampling` or `eval`."""
    whole = config.data.layout != "prompts"
    sampling = config.sampling if section == "sampling" else config.evaluation
    samples = config.algorithm.on_policy if section == "sampling" else bool(config.generator)
    if whole and not samples:
        sampling = sampling.model_copy(update={"max_tokens": 0})
    return PromptReader(
        rows,
        config.data.of_source(task.name),
        codec,
        _room(source, context, section, sampling),
        sampling.max_tokens,
        teacher_prompt=task.teacher is not None,
        may_lack_prompt=task.self_contained,
        response_ends=source.stop_ids if whole or samples < 1 else None,
        pad_id=source.pad_id if source.scalar else None,
        source=task.name,
    )


def _room(source: ModelSource, context: int | None, section: str, sampling: SamplingConfig) -> int | None:
    """What the context leaves for a prompt."""
    highest, vocabulary = max(sampling.stop_ids, default=0), source.config.vocab_size
    if highest >= vocabulary:
        raise InputError(f"{section}.stop_ids has {highest}, but the model's ids end at {vocabulary - 1}.")
    if context is None:
        return None
    if sampling.max_tokens >= context:
        raise InputError(
            f"{section}.max_tokens is {sampling.max_tokens}, which leaves no room for a prompt "
            f"in the model's context of {context} tokens."
        )
    return context - sampling.max_tokens
