"""The roles in this process, on one device and with one copy of the policy."""

from contextlib import ExitStack, closing

from treadle.config import Config
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.shared import NoEngine, SharedEngine
from treadle.launch.inputs import Inputs
from treadle.launch.plan.planning import fit, settings
from treadle.launch.plan.sizes import this_machine
from treadle.launch.roles import Roles
from treadle.model.policy import Policy
from treadle.system.threads import Background
from treadle.trainer.torch.rank import TrainerRank


def start_engine(config: Config, inputs: Inputs, background: Background, policy: Policy) -> SharedEngine | None:
    if "rollout" not in config.roles:
        return None
    experts = config.algorithm.router_replay == "r3"
    engine = BuiltinEngine(policy, inputs.codec.verbatim, config.rollout, inputs.longest, background, experts=experts)
    return SharedEngine(engine, background)


def start_roles(config: Config, inputs: Inputs, background: Background, stack: ExitStack) -> Roles:
    config = fit(config, inputs, this_machine(config.precision, 1))
    trainer = stack.enter_context(closing(TrainerRank(config, inputs.source, inputs.data.steps)))
    engine = start_engine(config, inputs, background, trainer.policy)
    return Roles(
        engine=engine,
        learner=trainer.learner,
        state=trainer,
        reference=trainer.frozen.get("reference"),
        teacher=trainer.frozen.get("teacher"),
        transport=engine or NoEngine(),
        facts={"runtime": "embedded", **trainer.facts(), **settings(config)},
    )
