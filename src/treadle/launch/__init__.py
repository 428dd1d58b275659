"""From a config to running parts. This is the only package that picks implementations."""

from treadle.launch.evaluation import evaluate
from treadle.launch.run import Run, Step, train

__all__ = ["Run", "Step", "evaluate", "train"]
