"""Reads and checks all that the user supplied, short of the model's weights."""

import logging
import math
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import FrozenModel
from treadle.algorithms.registry import make_algorithm, with_defaults, with_roles
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.config.data import HOLDOUT
from treadle.config.rollout import SamplingConfig
from treadle.data.prompts import PromptReader, TrainingSet, split
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING
from treadle.errors import InputError
from treadle.images import has_images
from treadle.launch.adapters import with_adapters
from treadle.launch.checks import check_degrees, check_megatron, check_model, check_readers, check_servers, find_scorers
from treadle.launch.gateway import GatewaySetup, check_gateway
from treadle.launch.requirements import check_requirements
from treadle.launch.revisions import Pinning, Revisions, pinned, stored
from treadle.model.loading import ModelSource, find_model
from treadle.protocols import Scorer
from treadle.records import Prompt
from treadle.rewards.grader import RewardGrader
from treadle.runs.display import Display
from treadle.runs.recorder import check_trackers

log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Lengths:
    """In tokens, of a request's context and completion together."""

    expected: int  # The most that the data or the gateway can bring. Engines are sized for it.
    limit: int  # The most that the models can take.


@dataclass(frozen=True)
class Inputs:
    config: Config  # With the roles that its algorithm needs, and its hub models pinned to commits.
    source: ModelSource
    scorers: dict[str, ModelSource]  # By role: every model but the policy.
    adapter: dict[str, bytes] | None  # The files of a LoRA run's `adapter/`, less the weights.
    algorithm: BaseAlgorithm
    codec: ChatTokenizer
    grader: RewardGrader
    gateway: GatewaySetup | None
    data: Data
    lengths: Lengths
    revisions: Revisions

    @property
    def unpinned(self) -> Config:
        """As a run stores it."""
        return self.config.updated(self.revisions.asked)

    @property
    def first(self) -> Prompt:
        train = self.data.train
        return train.whole(train.checked[0]) if train else self.data.sets[0][0]

    def show_first_prompt(self, display: Display) -> None:
        """With tools, an environment or an agent, it is not known until an episode has been played."""
        if not self.config.entry_point:
            first = self.first
            display.prompt(
                first, self.codec.verbatim(first.ids), [self.codec.verbatim(it.turns[-1].ids) for it in first.episodes]
            )

    def frozen_model(self, name: str, scorer: Scorer) -> FrozenModel:
        widths = (self.scorers[name].config.vocab_size, self.source.config.vocab_size)
        return FrozenModel(self.config.role_table[name], scorer, *widths)


def read_inputs(
    config: Config, stack: ExitStack, training: bool = True, here: bool = True, pinning: Pinning | None = None
) -> Inputs:
    """Unless the run is to start `here`, what is installed does not matter, and a model needs only its config.json."""
    pinning = pinning or Pinning.temporary(config, stack, resumes=training)
    config = with_defaults(stored(config, pinning.files))
    algorithm = make_algorithm(config)
    check_requirements(type(algorithm), config)
    config = with_roles(config, algorithm)
    config, revisions = pinned(config, pinning, training, weights=here)
    source = find_model(config.trainer.model, config.trust_remote_code, needs_tokenizer=here)
    source = replace(source, scalar=config.trainer.scalar)
    scorers = find_scorers(config, source, needs_tokenizer=here)
    config = with_adapters(config, revisions, source, scorers) if training else config
    adapter = check_model(config, source, scorers) if training or not config.train.lora else None
    if training and here:
        check_servers(config, config.roles)
        check_megatron(config)
        check_trackers(config.log.to)
    if training:
        check_degrees(config, source, scorers)
    codec = ChatTokenizer(
        source.tokenizer, config.data, config.gateway.tool_format, source.image_reader(config.data.image)
    )
    context = usable_context(config, source, *scorers.values())
    data = read_data(config, source, codec, context, training)
    if any(has_images(prompt.ids) for prompts in data.sets for prompt in prompts):
        check_readers(config, source, scorers)
    grader = RewardGrader(config.rewards, codec, config.sampling.max_tokens, data.steps)
    stack.enter_context(closing(grader)).start()
    for prompts in data.sets:
        grader.check(prompts)
    if config.rewards and not config.generator:
        log.warning("The rewards are never called: with algorithm.on_policy 0, nothing is sampled.")
    serves = config.entry_point or config.gateway.port is not None
    gateway = check_gateway(config, source, codec, context, stack) if serves else None
    limit = context or sys.maxsize
    expected = max(data.longest, gateway.longest if gateway else 0)
    if config.servers and config.data.max_prompt_tokens:  # A server cannot grow for a user's own prompts.
        expected = max(expected, min(config.data.max_prompt_tokens + config.sampling.max_tokens, limit))
    lengths = Lengths(expected, limit)
    return Inputs(config, source, scorers, adapter, algorithm, codec, grader, gateway, data, lengths, revisions)


def read_data(
    config: Config, source: ModelSource, codec: ChatTokenizer, context: int | None, training: bool = True
) -> Data:
    def reader(rows: Rows, section: str, sampling: SamplingConfig) -> PromptReader:
        whole = config.data.layout != "prompts"
        samples = config.algorithm.on_policy if section == "sampling" else bool(config.generator)
        if whole and not samples:
            sampling = sampling.model_copy(update={"max_tokens": 0})
        return PromptReader(
            rows,
            config.data,
            codec,
            _room(source, context, section, sampling),
            sampling.max_tokens,
            teacher_prompt=config.teacher is not None,
            may_lack_prompt=config.entry_point in ("agent", "environment"),
            response_ends=source.stop_ids if whole or samples < 1 else None,
            pad_id=source.pad_id if source.scalar else None,
        )

    train, sets, lengths = None, {}, []
    if training or config.data.holdout:
        rows = Rows(config.data.train_sources, config.data, TRAINING)
        kept, held = split(rows, config.data)
        sets = {HOLDOUT: (rows, held)} if len(held) else {}
    for name, sources in config.data.eval_sources.items():
        others = Rows(sources, config.data, HELD_OUT)
        sets[name] = (others, others.chosen)
    held_out = {}
    for name in config.data.eval_sets:
        others, indices = sets[name]
        read = reader(others, "eval", config.evaluation)
        held_out[name] = read.all(indices)
        lengths.append(max(map(read.needed, held_out[name])) + read.max_tokens)
    steps = config.steps or DEFAULT_STEPS
    if training:
        train = TrainingSet(reader(rows, "sampling", config.sampling), kept, held_out[HOLDOUT] if len(held) else ())
        lengths.append(train.longest + train.reader.max_tokens)
        if config.epochs:
            steps = math.ceil(round(config.epochs * len(train) / config.batch.prompts, 9))
    return Data(train, held_out, max(lengths), steps)


def usable_context(config: Config, *models: ModelSource) -> int | None:
    contexts = [model.context for model in models if model.context]
    return min(contexts) - (SERVER_MARGIN if config.servers else 0) if contexts else None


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
