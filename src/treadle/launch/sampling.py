"""From an engine to a collector of episodes, with the registry, the gateway and the agents in between."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from treadle.config import Config
from treadle.launch.inputs import Inputs
from treadle.protocols import Environment, Replicas
from treadle.rollout.collector import Collector, SingleTurn
from treadle.runs.services import ServiceRegistry
from treadle.system.threads import Background


def start_sampling(
    config: Config,
    inputs: Inputs,
    engine: Replicas | None,
    background: Background,
    stack: ExitStack,
    folder: Path | None = None,
    check: Callable[[], None] = lambda: None,
) -> tuple[Collector | None, ServiceRegistry]:
    registry = ServiceRegistry(engine, config.model, folder)
    background.start(registry.watch())
    if engine is None:
        return None, registry
    environment: Environment = SingleTurn(engine, inputs.grader)
    if inputs.front:
        gateway = inputs.front.start(engine, lambda: registry.services, background, stack)
        registry.gateway = gateway.url
        if config.entry_point:
            environment = inputs.front.agents(gateway, inputs.grader, stack)
    return Collector(
        engine, environment, inputs.grader, background, config.seed, inputs.source.stop_ids, check
    ), registry
