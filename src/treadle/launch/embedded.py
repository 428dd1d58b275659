"""The roles in this process, on one device and with one copy of the policy."""

from contextlib import ExitStack, closing

from treadle.config import Config
from treadle.devices.accelerator import pick_dtype, prepare_device
from treadle.devices.threads import Background
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.shared import SharedWeights
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.model.loading import load_policy
from treadle.model.policy import Policy
from treadle.trainer.torch.rank import TrainerRank


def start_engine(config: Config, inputs: Inputs, background: Background, policy: Policy | None = None) -> BuiltinEngine:
    if policy is None:
        device = prepare_device()
        policy = load_policy(inputs.source, pick_dtype(config.precision, device), device)
    return BuiltinEngine(policy, inputs.codec.verbatim, config.rollout, inputs.longest, background)


def start_roles(config: Config, inputs: Inputs, background: Background, stack: ExitStack) -> Roles:
    trainer = stack.enter_context(closing(TrainerRank(config, inputs.source, inputs.steps)))
    engine = start_engine(config, inputs, background, trainer.policy)
    facts = {"runtime": "embedded", **trainer.facts()}
    return Roles(engine, trainer.learner, trainer, trainer.reference, SharedWeights(engine, background), facts)
