"""The models that only score: the reference, and the teacher inside the trainer or in a replica of its own."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from treadle.config import Config
from treadle.devices.accelerator import pick_dtype, prepare_device
from treadle.devices.offload import Offload
from treadle.model import lora
from treadle.model.policy import Policy
from treadle.model.source import find_model
from treadle.records import Ask, Scores, Turn
from treadle.trainer.torch.activations import micro_batch_tokens
from treadle.trainer.torch.scorer import TorchScorer
from treadle.trainer.torch.sharding import ALONE, Ranks


def frozen_models(config: Config, policy: Policy, ranks: Ranks) -> dict[str, TorchScorer]:
    """Those that go with a policy in its own process. One model that has both jobs is loaded once."""
    wanted = {"reference": config.model} if config.algorithm.kl else {}
    if config.teacher and not (config.teacher.workers and config.on_ray):
        wanted["teacher"] = config.teacher.model

    @functools.cache
    def scorer(name: str) -> TorchScorer:
        if name != config.model or not config.train.lora:
            return load_frozen(config, name, policy.dtype, policy.device, ranks)
        base = functools.partial(lora.switched_off, policy)
        return TorchScorer(policy, config.sampling.temperature, _budget(config, policy, ranks), ranks, base)

    return {job: scorer(name) for job, name in wanted.items()}


def load_frozen(
    config: Config, name: str, dtype: torch.dtype, device: torch.device, ranks: Ranks, offload: bool = True
) -> TorchScorer:
    """In the compute precision. With `offload`, it waits in host memory between calls."""
    policy = ranks.load(find_model(name, config.trust_remote_code), dtype, device, trains=False)
    away = Offload(keep=True)

    @contextlib.contextmanager
    def brought_in() -> Iterator[None]:
        away.restore()
        yield
        away.release(policy.parameters() if offload else ())

    with brought_in():
        return TorchScorer(policy, config.sampling.temperature, _budget(config, policy, ranks), ranks, brought_in)


def _budget(config: Config, policy: Policy, ranks: Ranks) -> int:
    return micro_batch_tokens(config.train, policy, ranks.shards)


class TeacherReplica:
    """A whole teacher on one device."""

    def __init__(self, config: Config, longest: int) -> None:
        colocated = ("teacher",) not in config.pools
        assert config.teacher is not None
        dtype = pick_dtype(config.precision, device := prepare_device())
        self._scorer = load_frozen(config, config.teacher.model, dtype, device, ALONE, offload=colocated)

    def score(self, turns: Sequence[Turn], ask: Ask, model: str) -> Scores[NDArray[Any]]:
        return self._scorer.score(turns, ask)
