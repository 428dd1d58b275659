"""From a config to running parts. This is the only package that picks implementations."""

from treadle.launch.run import Run, evaluate, train

__all__ = ["Run", "evaluate", "train"]
