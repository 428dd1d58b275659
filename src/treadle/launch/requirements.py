"""What an algorithm needs of a config, and the keys that a built-in one would ignore.

A `Config` cannot judge these by a name alone: a user's own algorithm may be registered as `dpo` or `ppo` later.
"""

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.offline import Offline, Sft
from treadle.algorithms.ppo import Ppo
from treadle.algorithms.preferences import Dpo, RewardModel
from treadle.config import Config
from treadle.config.algorithm import OF_PPO, PAIRWISE_LOSSES, AlgorithmConfig
from treadle.config.checks import ungraded
from treadle.errors import InputError

_NOT_OF_PPO = {"args", "advantage", "kl_estimator", "teacher_weight", "beta", "on_policy", "sft_weight", "renormalize"}
# The keys under `algorithm` that each reads.
_READS: dict[type, set[str]] = {
    Sft: {"on_policy", "average"},
    Dpo: {"on_policy", "loss", "beta", "margin", "sft_weight"},
    RewardModel: {"on_policy"},
    Ppo: OF_PPO | set(AlgorithmConfig.model_fields) - _NOT_OF_PPO,
}


def check_requirements(kind: type[BaseAlgorithm], config: Config) -> None:
    """The config has the algorithm's defaults."""
    name, options, data = config.algorithm.reference, config.algorithm, config.data
    idle = [f"algorithm.{key}" for key in options.changed() if key not in {"name", *_READS.get(kind, [key])}]
    if data.layout == "prompts":
        idle += ["data.max_length"] * bool(data.max_length)
    else:
        idle += ["data.prefill"] * data.prefill
        idle += ["data.columns.response"] * bool(data.layout == "pairs" and data.columns.response)
    if issubclass(kind, Offline):
        idle += ["batch.samples"] * (config.batch.samples > 1) + ["algorithm.on_policy"] * bool(options.on_policy)
    if idle:
        raise InputError(f"{idle[0]} has no effect on {name}, which algorithm.name is.")
    if kind.__module__.startswith("treadle."):
        for key, value, usual in (("data.layout", data.layout, "prompts"), ("train.head", config.train.head, "tokens")):
            if value != (needed := kind.config_defaults.get(key, usual)):
                raise InputError(f"{key} is {value}, but {name} needs {needed}. Leave it out.")
    for problem in ungraded(config) if data.layout == "prompts" else ():
        raise InputError(str(problem))
    if kind in (Dpo, Ppo) and (options.loss in PAIRWISE_LOSSES) != (kind is Dpo):
        raise InputError(
            f"algorithm.loss is {options.loss}, but dpo, and dpo alone, takes {', '.join(PAIRWISE_LOSSES)}."
        )
    if kind is Dpo and not options.beta:
        raise InputError("algorithm.beta is 0, with which dpo would learn nothing.")
