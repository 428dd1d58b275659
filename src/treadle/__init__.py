"""Treadle post-trains language models by reinforcement learning.

The names in `__all__` are the public interface. They load on first use, so that `treadle --help` and reward workers
never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.cluster.connection import Cluster
    from treadle.config import Config
    from treadle.errors import InputError, RunError
    from treadle.launch import Run, evaluate, train
    from treadle.runs.folder import Result

__all__ = ["Cluster", "Config", "InputError", "Result", "Run", "RunError", "evaluate", "train"]

_HOMES = {
    "Cluster": "cluster.connection",
    "Config": "config",
    "InputError": "errors",
    "Result": "runs.folder",
    "Run": "launch",
    "RunError": "errors",
    "evaluate": "launch",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
