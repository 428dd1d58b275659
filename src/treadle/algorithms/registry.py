"""From `algorithm.name` to an algorithm. The built-in ones are registered as a user's would be."""

import functools
import inspect
import json

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.dropped_keys import note_dropped_keys
from treadle.algorithms.gkd import Gkd
from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.offline import Sft
from treadle.algorithms.ppo import Ppo
from treadle.algorithms.preferences import Dpo, RewardModel
from treadle.config import Config, load_config
from treadle.config.algorithm import NAMES, unknown_name
from treadle.errors import InputError, summary
from treadle.system.imports import find, pickled, send_with_its_code

_REGISTERED: dict[str, type[BaseAlgorithm]] = {}
# A user's own algorithm may take these names, which were free in the first release.
_REPLACEABLE: dict[str, type[BaseAlgorithm]] = {"ppo": Ppo, "sft": Sft, "dpo": Dpo, "reward_model": RewardModel}


def register_algorithm(name: str, algorithm: type[BaseAlgorithm]) -> None:
    """Let `algorithm.name` be `name`, in this process."""
    if not isinstance(name, str) or not name or ":" in name:
        raise InputError(f"An algorithm's name is text without a colon, not {name!r}.")
    earlier = _REGISTERED.get(name)
    if earlier and not (inspect.isclass(algorithm) and repr(earlier) == repr(algorithm)):  # A cell may be run twice.
        raise InputError(f"The algorithm `{name}` is already registered. Choose another name.")
    _REGISTERED[name] = _checked(name, algorithm)
    NAMES.add(name)


def with_defaults(config: Config) -> Config:
    """With the algorithm's own, for the keys that the config does not set."""
    for key, value in _class_of(config).config_defaults.items():
        *path, last = key.split(".")
        section = functools.reduce(getattr, path, config)
        if last not in section.model_fields_set:
            config = load_config(config, [f"{key}={json.dumps(value)}"])
    return config


def _class_of(config: Config) -> type[BaseAlgorithm]:
    given, name = config.algorithm.name, config.algorithm.reference
    if known := (_REPLACEABLE | _REGISTERED).get(name):
        return known
    if ":" not in name:
        raise InputError(f"algorithm.name {unknown_name(name)}")
    try:
        return _checked(name, find(given) if isinstance(given, str) else given)
    except InputError as error:
        raise InputError(f"algorithm.name is {name}: {error}") from None
    except Exception as error:
        raise InputError(f"algorithm.name is {name}, which cannot be made: {summary(error)}") from None


def make_algorithm(config: Config) -> BaseAlgorithm:
    name, args, kind = config.algorithm.reference, config.algorithm.args, _class_of(config)
    try:
        send_with_its_code(kind)
        algorithm = kind(config.portable, **args)
        if config.distributed:
            pickled(algorithm)
    except InputError as error:
        raise InputError(f"algorithm.name is {name}: {error}") from None
    except Exception as error:
        raise InputError(f"algorithm.name is {name}, which cannot be made: {summary(error)}") from None
    note_dropped_keys(algorithm)
    return algorithm


def with_roles(config: Config, algorithm: BaseAlgorithm) -> Config:
    """The config whose table of roles is just what the algorithm asks for."""
    wanted, name = {"train", *algorithm.roles()}, config.algorithm.reference
    if "critic" in wanted and "critic" not in config.role_table:
        config = load_config(config, ["critic={}"])
    if "rollout" in wanted and "rollout" not in config.role_table and config.data.layout != "prompts":
        config = load_config(config, ["eval.generate=true"])
    if "reference" in wanted and "reference" not in config.role_table:
        config = load_config(config, ["scorers.reference={}"])
    if "rollout" not in wanted and config.algorithm.on_policy:
        config = load_config(config, ["algorithm.on_policy=0"])
    wanted |= {"rollout"} if config.eval.generate else set()
    # To an algorithm, all the teachers are one, and it never sees the roles that grade.
    present = {"teacher" if it.privileged else it.name for it in config.role_table.values() if it.kind != "grades"}
    for role in sorted(wanted - present):
        key = {"teacher": "teacher.model", "rollout": "algorithm.on_policy above 0"}.get(role, f"scorers.{role}.model")
        raise InputError(f"algorithm.name is {name}, which needs the role `{role}`. Set {key}.")
    for role in sorted(present - wanted):
        raise InputError(f"The config has the role `{role}`, but {name} does not list it in its `roles`.")
    return config


def _checked(name: str, algorithm: object) -> type[BaseAlgorithm]:
    if not (inspect.isclass(algorithm) and issubclass(algorithm, BaseAlgorithm)):
        raise InputError(f"`{name}` is not a subclass of treadle.Algorithm or treadle.BaseAlgorithm.")
    return algorithm


register_algorithm("grpo", Algorithm)
register_algorithm("gkd", Gkd)
