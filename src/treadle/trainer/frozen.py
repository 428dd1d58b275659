"""The models that only score: the reference, and a teacher inside the trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from treadle.config import Config
from treadle.devices.offload import Offload
from treadle.trainer.body import Body
from treadle.trainer.scorer import BodyScorer


def frozen_models(config: Config, policy: Body, load: Callable[[str], Body]) -> dict[str, BodyScorer]:
    """One model that has both jobs is loaded once, and the base of adapters not at all."""
    wanted = {"reference": config.model} if config.algorithm.kl else {}
    if config.teacher and not (config.teacher.workers and config.on_ray):
        wanted["teacher"] = config.teacher.model

    @functools.cache
    def scorer(name: str) -> BodyScorer:
        if name == config.model and config.train.lora:
            return BodyScorer(policy, config.sampling.temperature, policy.without_adapters)
        return offloaded(load(name), config.sampling.temperature)

    return {job: scorer(name) for job, name in wanted.items()}


def offloaded(body: Body, temperature: float) -> BodyScorer:
    """It waits in host memory between calls."""
    away = Offload(keep=True, constant=True)

    @contextlib.contextmanager
    def brought_in() -> Iterator[None]:
        away.restore()
        yield
        away.release(body.parameters())

    with brought_in():
        return BodyScorer(body, temperature, brought_in)
