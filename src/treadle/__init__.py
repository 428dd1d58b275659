"""Treadle post-trains language models by reinforcement learning.

The names in `__all__` are the public interface. They load on first use, so that `treadle --help` and reward workers
never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.algorithms.base import BaseAlgorithm
    from treadle.algorithms.grpo import Algorithm
    from treadle.algorithms.registry import register_algorithm
    from treadle.config import Config
    from treadle.errors import InputError, RunError
    from treadle.launch import Run, Step, evaluate, train
    from treadle.records import Batch, Outcome
    from treadle.runs.folder import Result
    from treadle.runtime.ray import Cluster
    from treadle.system.sandbox import Sandbox

_HOMES = {
    "algorithms.base": ["BaseAlgorithm"],
    "algorithms.grpo": ["Algorithm"],
    "algorithms.registry": ["register_algorithm"],
    "config": ["Config"],
    "errors": ["InputError", "RunError"],
    "launch": ["Run", "Step", "evaluate", "train"],
    "records": ["Batch", "Outcome"],
    "runs.folder": ["Result"],
    "runtime.ray": ["Cluster"],
    "system.sandbox": ["Sandbox"],
}
__all__ = [
    "Algorithm",
    "BaseAlgorithm",
    "Batch",
    "Cluster",
    "Config",
    "InputError",
    "Outcome",
    "Result",
    "Run",
    "RunError",
    "Sandbox",
    "Step",
    "evaluate",
    "register_algorithm",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"treadle.{module}"), name)
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")
