"""From `algorithm.name` to an algorithm. The built-in ones are registered as a user's would be."""

import inspect

from treadle.algorithms.gkd import Gkd
from treadle.algorithms.grpo import Algorithm
from treadle.config import Config
from treadle.errors import InputError, suggest, summary
from treadle.system.imports import find, pickled, send_with_its_code

_REGISTERED: dict[str, type[Algorithm]] = {}


def register_algorithm(name: str, algorithm: type[Algorithm]) -> None:
    """Let `algorithm.name` be `name`, in this process."""
    if not isinstance(name, str) or not name or ":" in name:
        raise InputError(f"An algorithm's name is text without a colon, not {name!r}.")
    if name in _REGISTERED:
        raise InputError(f"The algorithm `{name}` is already registered. Choose another name.")
    _REGISTERED[name] = _checked(name, algorithm)


def make_algorithm(config: Config) -> Algorithm:
    name, args = config.algorithm.name, config.algorithm.args
    if name not in _REGISTERED and ":" not in name:
        raise InputError(f"algorithm.name is `{name}`. {suggest(name, _REGISTERED)} Name your own as file.py:Class.")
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
    return algorithm


def _checked(name: str, algorithm: object) -> type[Algorithm]:
    if not (inspect.isclass(algorithm) and issubclass(algorithm, Algorithm)):
        raise InputError(f"`{name}` is not a subclass of treadle.Algorithm.")
    return algorithm


register_algorithm("grpo", Algorithm)
register_algorithm("gkd", Gkd)
