"""Reads and checks all that the user supplied, short of the model's weights."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.models import FrozenModel
from treadle.algorithms.registry import make_algorithm, with_defaults, with_roles
from treadle.algorithms.teachers import SourceTeachers
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.images import has_images
from treadle.launch.adapters import with_adapters
from treadle.launch.checks import check_degrees, check_megatron, check_model, check_readers, check_servers, find_scorers
from treadle.launch.data import Data, read_data
from treadle.launch.gateway import GatewaySetup, check_gateway
from treadle.launch.requirements import check_requirements
from treadle.launch.revisions import Pinning, Revisions, pinned, stored
from treadle.launch.rewards import find_graders, start_graders
from treadle.model.loading import ModelSource, find_model
from treadle.protocols import Scorer
from treadle.records import Prompt
from treadle.rewards.mixture import SourceGraders
from treadle.runs.display import Display
from treadle.runs.recorder import check_trackers

log = logging.getLogger(__name__)

SERVER_MARGIN = 8  # Tokens at the end of the context that a server keeps for itself.


@dataclass(frozen=True)
class Lengths:
    """In tokens, of a request's context and completion together."""

    expected: int  # The most that the data or the gateway can bring. Engines are sized for it.
    limit: int  # The most that the models can take.


@dataclass(frozen=True)
class Inputs:
    config: Config  # With the roles that its algorithm needs, and its hub models pinned to commits.
    source: ModelSource
    scorers: dict[str, ModelSource]  # By role: every other model that reads the policy's tokens.
    graders: dict[str, ModelSource]  # By role.
    adapter: dict[str, bytes] | None  # The files of a LoRA run's `adapter/`, less the weights.
    algorithm: BaseAlgorithm
    codec: ChatTokenizer
    grader: SourceGraders
    gateway: GatewaySetup | None
    data: Data
    lengths: Lengths
    revisions: Revisions
    storage: bytes | None = None  # The factory of `checkpoint.storage`, pickled.

    @property
    def unpinned(self) -> Config:
        """As a run stores it."""
        return self.config.updated(self.revisions.asked)

    @property
    def first(self) -> Prompt:
        return self.data.train.sets[0].whole(0) if self.data.train else self.data.sets[0][0]

    def show_first_prompt(self, display: Display) -> None:
        """With tools, an environment or an agent, it is not known until an episode has been played."""
        if not self.config.tasks[(first := self.first).source].entry_point:
            display.prompt(
                first, self.codec.verbatim(first.ids), [self.codec.verbatim(it.turns[-1].ids) for it in first.episodes]
            )

    def frozen_models(self, scorers: Mapping[str, Scorer]) -> dict[str, FrozenModel]:
        """By role, except that all the teachers are one `teacher`."""
        roles, tasks, width = self.config.role_table, self.config.tasks, self.source.config.vocab_size
        models = {
            name: FrozenModel(roles[name], scorer, self.scorers[name].config.vocab_size, width)
            for name, scorer in scorers.items()
        }
        teachers = {name: models[task.teacher] for name, task in tasks.items() if task.teacher}
        frozen = {name: model for name, model in models.items() if not model.role.privileged}
        if len(self.config.teachers) == 1 and teachers.keys() >= self.config.data.mixture.keys():
            return frozen | {"teacher": next(iter(teachers.values()))}
        return frozen | ({"teacher": SourceTeachers.of(teachers)} if teachers else {})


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
    graders = find_graders(config, needs_tokenizer=here)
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
    grader = start_graders(config, graders if here else {}, codec, data.steps, stack)
    for prompts in data.sets:
        grader.check(prompts)
    _note_idle_keys(config)
    serves = config.entry_point or config.gateway.port is not None
    gateway = check_gateway(config, source, codec, context, stack) if serves else None
    limit = context or sys.maxsize
    expected = max(data.longest, gateway.longest if gateway else 0)
    if config.servers and config.data.max_prompt_tokens:  # A server cannot grow for a user's own prompts.
        expected = max(expected, min(config.data.max_prompt_tokens + config.sampling.max_tokens, limit))
    lengths = Lengths(expected, limit)
    return Inputs(
        config, source, scorers, graders, adapter, algorithm, codec, grader, gateway, data, lengths, revisions
    )


def _note_idle_keys(config: Config) -> None:
    own, *sources = config.tasks.values()
    if any(task.rewards for task in (own, *sources)) and not config.generator:
        log.warning("The rewards are never called: with algorithm.on_policy 0, nothing is sampled.")
    if sources and not config.data.of_source("").eval_sets:
        used = {key for task in sources for key in (task.rewards_key, task.code_key, task.teacher)}
        for key in sorted(
            {own.rewards_key if own.rewards else None, own.code_key, own.teacher} - used - {None}, key=str
        ):
            log.warning(f"Each source has its own `{key}`, so the run's serves only rows that `step.sample` is given.")


def usable_context(config: Config, *models: ModelSource) -> int | None:
    contexts = [model.context for model in models if model.context]
    return min(contexts) - (SERVER_MARGIN if config.servers else 0) if contexts else None
