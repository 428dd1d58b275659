"""Says which keys a user's algorithm leaves without effect, by replacing the method that applies them.

They cannot be applied on its behalf: a loss may already add its own KL term, and would then have it twice.
"""

import logging

from treadle.algorithms.base import BaseAlgorithm
from treadle.algorithms.gkd import Gkd
from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.offline import Sft
from treadle.algorithms.ppo import Ppo
from treadle.algorithms.preferences import Dpo, RewardModel
from treadle.system.user_code import UserCode, words_in

log = logging.getLogger(__name__)

_OF_STEP = {"average", "overlong_filter", "updates"}
_OF_SURROGATE = {"loss", "clip_low", "clip_high", "dual_clip", "cap", "tau_positive", "tau_negative"}
_OF_CORRECTION = {"correction", "correction_cap", "correction_level"}
# The keys that each built-in method applies. All are under `algorithm`, but for `batch.updates`.
_APPLIES: dict[type, dict[str, set[str]]] = {
    Algorithm: {
        "step": _OF_STEP | {"credit", "gamma"},
        "advantages": {"advantage"},
        "loss": {"kl", "kl_estimator", "entropy_bonus", "teacher_weight", *_OF_SURROGATE, *_OF_CORRECTION},
    },
    Gkd: {"step": _OF_STEP, "loss": {"beta", "renormalize", "sft_weight"}},
    Ppo: {
        "step": _OF_STEP | {"kl", "credit", "gamma", "lam", "whiten", "epochs"},
        "loss": {"entropy_bonus", *_OF_SURROGATE, *_OF_CORRECTION},
    },
    Sft: {"step": {"average", "updates"}},
    Dpo: {"step": {"updates"}, "loss": {"loss", "beta", "margin", "sft_weight"}},
    RewardModel: {"step": {"updates"}},
}


def note_dropped_keys(algorithm: BaseAlgorithm) -> None:
    kind = type(algorithm)
    if kind in _APPLIES:
        return
    words = set().union(*map(words_in, UserCode(kind).functions))
    dropped = _asked(algorithm, words) - _applied(kind, words) - words
    for key in sorted(dropped):
        section = "batch" if key == "updates" else "algorithm"
        methods = {name for base in kind.__mro__ for name, keys in _APPLIES.get(base, {}).items() if key in keys}
        remedy = "".join(f" The built-in `{name}`, which it never calls, would apply it." for name in methods)
        log.warning(f"{section}.{key} has no effect: {kind.__name__} never reads it.{remedy}")


def _asked(algorithm: BaseAlgorithm, words: set[str]) -> set[str]:
    config = algorithm.config
    keys = {*config.algorithm.changed(), *config.batch.changed()}
    if config.correction == "none":
        keys.discard("correction")
    elif "sampled" not in words:  # Staleness turns it on.
        keys.add("correction")
    if config.teachers and isinstance(algorithm, Algorithm) and "teacher" not in words:
        keys.add("teacher_weight")
    return keys & {key for methods in _APPLIES.values() for applied in methods.values() for key in applied}


def _applied(kind: type, words: set[str]) -> set[str]:
    """By the built-in methods that still run."""
    methods = next((_APPLIES[base] for base in kind.__mro__ if base in _APPLIES), {})
    called = set(methods) if _reaches_built_in(kind, "step") else set(methods) & words
    return {key for name in called if _reaches_built_in(kind, name) for key in methods[name]}


def _reaches_built_in(kind: type, method: str) -> bool:
    """Whether each class that overrides the method also calls the one above it."""
    for owner in kind.__mro__:
        if owner in _APPLIES:
            return True
        if method in vars(owner):
            above = {"super", *(base.__name__ for base in owner.__mro__[1:])}
            inherited = {function for base in owner.__bases__ for function in UserCode(base).functions}
            mentions = map(words_in, set(UserCode(owner).functions) - inherited)
            if not any(method in words and words & above for words in mentions):
                return False
    return False
