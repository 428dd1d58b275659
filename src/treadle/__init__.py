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
    "Step",
    "evaluate",
    "register_algorithm",
    "train",
]

_HOMES = {
    "Algorithm": "algorithms.grpo",
    "BaseAlgorithm": "algorithms.base",
    "Batch": "records",
    "Cluster": "runtime.ray",
    "Config": "config",
    "InputError": "errors",
    "Outcome": "records",
    "Result": "runs.folder",
    "Run": "launch",
    "RunError": "errors",
    "Step": "launch",
    "evaluate": "launch",
    "register_algorithm": "algorithms.registry",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
