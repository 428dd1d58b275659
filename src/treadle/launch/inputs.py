"""Reads and checks all that the user supplied, short of the model's weights."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass

from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.registry import make_algorithm
from treadle.chat.codec import Codec
from treadle.config import Config
from treadle.launch.data import Data, read_data, usable_context
from treadle.launch.degrees import check_degrees, check_megatron
from treadle.launch.gateway import Front, check_front
from treadle.launch.models import check_model, find_teacher
from treadle.launch.servers import check_servers
from treadle.model.source import ModelSource, find_model
from treadle.records import Prompt
from treadle.rewards.grader import RewardGrader
from treadle.runs.trackers import check_trackers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    teacher: ModelSource | None
    adapter: dict[str, bytes] | None  # The files of a LoRA run's `adapter/`, less the weights.
    algorithm: Algorithm
    codec: Codec
    grader: RewardGrader
    front: Front | None
    data: Data

    @property
    def first(self) -> Prompt:
        return self.data.sets[0][0]

    @property
    def longest(self) -> int:
        """The most tokens in any request."""
        return max(self.data.longest, self.front.longest if self.front else 0)


def read_inputs(config: Config, stack: ExitStack, training: bool = True, here: bool = True) -> Inputs:
    """Unless the run is to start `here`, what is installed does not matter, and a model needs only its config.json."""
    algorithm = make_algorithm(config)
    source = find_model(config.model, config.trust_remote_code, needs_tokenizer=here)
    teacher, adapter = find_teacher(config, source, needs_tokenizer=here), check_model(config, source)
    if training and here:
        check_servers(config)
        check_megatron(config)
        check_trackers(config)
    if training:
        check_degrees(config, source, teacher)
    codec, context = Codec(source.tokenizer, config.data), usable_context(config, source, teacher)
    data = read_data(config, source, codec, context, training)
    grader = RewardGrader(config.rewards, codec, config.sampling.max_tokens, data.steps)
    stack.enter_context(closing(grader)).start()
    for prompts in data.sets:
        grader.check(prompts)
    if config.rewards and not config.algorithm.on_policy:
        log.warning("The rewards are never called: with algorithm.on_policy 0, nothing is sampled.")
    serves = config.door or config.gateway.port is not None
    front = check_front(config, source, codec, context, stack) if serves else None
    return Inputs(source, teacher, adapter, algorithm, codec, grader, front, data)
