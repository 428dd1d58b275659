"""From `algorithm.name` to an algorithm. The built-in ones are registered as a user's would be."""

import inspect

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.dropped_keys import note_dropped_keys
from treadle.algorithms.gkd import Gkd
from treadle.algorithms.grpo import Algorithm
from treadle.config import Config, load_config
from treadle.config.algorithm import NAMES, unknown_name
from treadle.errors import InputError, summary
from treadle.system.imports import find, pickled, send_with_its_code

_REGISTERED: dict[str, type[BaseAlgorithm]] = {}


def register_algorithm(name: str, algorithm: type[BaseAlgorithm]) -> None:
    """Let `algorithm.name` be `name`, in this process."""
    if not isinstance(name, str) or not name or ":" in name:
        raise InputError(f"An algorithm's name is text without a colon, not {name!r}.")
    if name in _REGISTERED:
        raise InputError(f"The algorithm `{name}` is already registered. Choose another name.")
    _REGISTERED[name] = _checked(name, algorithm)
    NAMES.add(name)


def make_algorithm(config: Config) -> BaseAlgorithm:
    name, args = config.algorithm.name, config.algorithm.args
    if name not in _REGISTERED and ":" not in name:
        raise InputError(f"algorithm.name {unknown_name(name)}")
    try:
        kind = _REGISTERED.get(name) or _checked(name, find(name))
        send_with_its_code(kind)
        algorithm = kind(config.portable, **args)
        if config.on_ray:
            pickled(algorithm)
    except InputError as error:
        raise InputError(f"algorithm.name is {name}: {error}") from None
    except Exception as error:
        raise InputError(f"algorithm.name is {name}, which cannot be made: {summary(error)}") from None
    note_dropped_keys(algorithm)
    return algorithm


def with_roles(config: Config, algorithm: BaseAlgorithm) -> Config:
    """The config whose table of roles is just what the algorithm asks for."""
    wanted, name = {"train", *algorithm.roles()}, config.algorithm.name
    if "reference" in wanted and "reference" not in config.role_table:
        config = load_config(config, ["scorers.reference={}"])
    if "rollout" not in wanted and "rollout" in config.role_table:
        config = load_config(config, ["algorithm.on_policy=0"])
    for role in sorted(wanted - set(config.role_table)):
        key = {"teacher": "teacher.model", "rollout": "algorithm.on_policy above 0"}.get(role, f"scorers.{role}.model")
        raise InputError(f"algorithm.name is {name}, which needs the role `{role}`. Set {key}.")
    for role in sorted(set(config.role_table) - wanted):
        raise InputError(f"The config has the role `{role}`, but {name} does not list it in its `roles`.")
    return config


def _checked(name: str, algorithm: object) -> type[BaseAlgorithm]:
    if not (inspect.isclass(algorithm) and issubclass(algorithm, BaseAlgorithm)):
        raise InputError(f"`{name}` is not a subclass of treadle.Algorithm or treadle.BaseAlgorithm.")
    return algorithm


register_algorithm("grpo", Algorithm)
register_algorithm("gkd", Gkd)
