"""The learning rate, as a function of the step alone."""

import math

from treadle.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 1. The fall would reach `min_lr` just after the last step, so no step has a rate of 0."""
    warmup = math.ceil(round(config.warmup * steps, 6) if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.min_lr + (config.lr - config.min_lr) * left
