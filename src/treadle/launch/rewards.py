"""From a config's rewards to graders: the models of those that are learned, and the processes of the others."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.config.data import DataConfig
from treadle.config.learned import JudgeConfig, LearnedRewardConfig
from treadle.config.roles import Role
from treadle.config.tasks import Task
from treadle.data.layouts import template_arguments
from treadle.errors import InputError
from treadle.model.classifier import find_classifier, is_classifier
from treadle.model.loading import ModelSource, find_model
from treadle.rewards.grader import RewardGrader
from treadle.rewards.learned import ClassifierReward, LocalJudge, LocalReward
from treadle.rewards.mixture import SourceGraders


def find_graders(config: Config, needs_tokenizer: bool = True) -> dict[str, ModelSource]:
    """The model of each role that grades."""
    sources = {}
    for role in config.roles_that("grades"):
        judges = isinstance(role.section, JudgeConfig)
        try:
            source = (find_model if judges else find_classifier)(role.model, config.trusts(role), needs_tokenizer)
        except InputError as error:
            raise InputError(f"{role.key}.{error}") from None
        if judges and is_classifier(source.plain_config()):
            raise InputError(
                f"{role.model_key}: {source.name} is a sequence classifier. Use the reward `reward_model`."
            )
        source.check_loadable(role.model_key)
        sources[role.name] = source
    return sources


def start_graders(
    config: Config, models: Mapping[str, ModelSource], codec: ChatTokenizer, steps: int, stack: ExitStack
) -> SourceGraders:
    graders = {}
    for key, task in {task.rewards_key: task for task in config.tasks.values()}.items():
        local = local_rewards(config, task, models)
        graders[key] = RewardGrader(task.rewards, codec, config.sampling.max_tokens, steps, config.seed, local)
        stack.enter_context(closing(graders[key])).start()
    return SourceGraders({name: graders[task.rewards_key] for name, task in config.tasks.items()})


def local_rewards(config: Config, task: Task, models: Mapping[str, ModelSource]) -> dict[int, LocalReward]:
    """By their places in the task's rewards."""
    roles = {role.key: role for role in config.namings if role.name in models}
    local = {}
    for at, reward in enumerate(task.rewards):
        if (role := roles.get(f"{task.rewards_key}.{at}.args")) and reward.learned:
            local[at] = _local(role, reward.learned, models[role.name], config.data)
    return local


def _local(role: Role, args: LearnedRewardConfig, model: ModelSource, data: DataConfig) -> LocalReward:
    try:
        codec = ChatTokenizer(model.tokenizer, DataConfig(template=args.template, date=data.date))
    except InputError as error:
        raise InputError(f"{role.key}.template, which is as data.template: {error}") from None
    if not isinstance(args, JudgeConfig):
        return ClassifierReward(role.name, codec, model.context or sys.maxsize, template_arguments)
    if not codec.template:
        raise InputError(f"{role.model_key}: {model.name} has no chat template. Name a file in template.chat_template.")
    context = min(model.context or args.cache_tokens, args.cache_tokens)
    if args.max_tokens >= context:
        raise InputError(
            f"{role.key}.max_tokens is {args.max_tokens}, which leaves no room for a prompt in the judge's "
            f"{context} tokens: the least of its context and {role.key}.cache_tokens."
        )
    return LocalJudge(role.name, codec, context, args, model.stop_ids)
