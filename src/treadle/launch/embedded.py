"""The roles in this process, on one device and with one copy of the policy."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from treadle.config import Config
from treadle.devices import matmul
from treadle.devices.accelerator import pick_device, pick_dtype
from treadle.devices.allocator import keep_freed_memory
from treadle.devices.threads import Background
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.shared import SharedWeights
from treadle.launch.inputs import Inputs
from treadle.model.loading import load_policy
from treadle.model.policy import Policy
from treadle.protocols import Engine, Learner, Scorer, Transport
from treadle.trainer.torch.learner import TorchLearner
from treadle.trainer.torch.scorer import TorchScorer


@dataclass(frozen=True)
class Roles:
    engine: Engine
    learner: Learner
    reference: Scorer | None
    transport: Transport
    facts: dict[str, Any]  # What was chosen for this machine, and can change the rounding.


def start_engine(config: Config, inputs: Inputs, background: Background) -> tuple[Policy, BuiltinEngine]:
    device = pick_device()
    if device.type == "cpu":
        keep_freed_memory()
    policy = load_policy(inputs.source, pick_dtype(config.precision, device), device)
    return policy, BuiltinEngine(policy, inputs.codec.verbatim, config.rollout, inputs.longest, background)


def start_roles(config: Config, inputs: Inputs, background: Background) -> Roles:
    policy, engine = start_engine(config, inputs, background)
    temperature = config.sampling.temperature
    # Copied before the learner adds its hooks.
    frozen = copy.deepcopy(policy).requires_grad_(False) if config.algorithm.kl else None
    learner = TorchLearner(inputs.source, policy, config.train, config.optimizer, temperature, inputs.steps)
    reference = TorchScorer(frozen, temperature, learner.scorer.budget) if frozen else None
    facts = {
        "device": policy.device.type,
        "precision": "bf16" if policy.model.dtype == torch.bfloat16 else "fp32",
        "path": "fast" if policy.abilities.packs else "plain",
        "micro_batch_tokens": learner.scorer.budget,
        "threads": torch.get_num_threads(),
        **({"matmul": matmul.choice()} if policy.device.type == "cpu" else {}),
    }
    return Roles(engine, learner, reference, SharedWeights(engine, background), facts)
