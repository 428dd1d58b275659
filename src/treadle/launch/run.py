"""The Python interface: `train`, `evaluate` and `Run`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any, Self

from treadle.algorithms.grpo import Grpo
from treadle.config import Config, ConfigSource, load_config
from treadle.data.prompts import Shuffled
from treadle.devices.accelerator import release_memory
from treadle.devices.threads import Background
from treadle.errors import InputError, RunError
from treadle.launch import embedded, on_ray
from treadle.launch.inputs import Inputs, read_inputs
from treadle.loop import Loop
from treadle.protocols import Engine
from treadle.rollout.collector import Collector, Evaluation, Rollout
from treadle.rollout.environments import SingleTurn
from treadle.runs.display import Display
from treadle.runs.folder import Result, RunFolder
from treadle.runs.health import Health, always_fails
from treadle.runs.metrics import describe_eval
from treadle.runs.recorder import Recorder

log = logging.getLogger(__name__)


class Run:
    """One training run, in stages. As a context manager it starts on entry and closes on exit."""

    def __init__(self, config: ConfigSource, overrides: Sequence[str] = ()) -> None:
        self.config: Config = load_config(config, overrides)
        self._stack = ExitStack()
        self._started = False
        self._loop: Loop | None = None

    def start(self) -> Self:
        """Check every input, then load the model. Nothing is left running if that fails."""
        if not self._started:
            with ExitStack() as stack:
                self._loop = _assemble(self.config, stack)
                self._stack, self._started = stack.pop_all(), True
        return self

    def train(self) -> Result:
        """Train for all the steps and save the model. It starts the run if need be."""
        self.start()
        if self._loop is None:
            raise RunError("This run has already trained, or is closed. Make a new Run.")
        loop, self._loop = self._loop, None
        return loop.run()

    def close(self) -> None:
        """Stop the workers and free the model. It is safe to call at any time, and twice."""
        self._loop = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Train from a YAML file, a dict or a `Config`, with overrides such as `optimizer.lr=2e-5`."""
    with Run(config, overrides) as run:
        return run.train()


def evaluate(config: ConfigSource, overrides: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Score the config's model on `data.eval`. Returns a line for each set, as in eval.jsonl, and writes nothing."""
    config = load_config(config, overrides)
    if not config.data.eval_files:
        raise InputError("data.eval is not set, so there is nothing to evaluate on.")
    with ExitStack() as stack:
        display, background = _open(stack)
        inputs = read_inputs(config, stack, training=False)
        first = next(iter(inputs.held_out.values()))[0]
        display.prompt(first, inputs.codec.verbatim(first.ids))
        engine = embedded.start_engine(config, inputs, background)
        display.phase("eval")
        sets = dict(
            Evaluation(_collector(config, inputs, engine, background), inputs.held_out, config.evaluation).collect()
        )
    groups = [group for held_out in sets.values() for group in held_out]
    for label in groups[0].episodes[0].failures:
        if all(label in episode.failures for group in groups for episode in group.episodes):
            raise RunError(always_fails(label, groups))
    return [describe_eval(0, name, held_out, config.eval) for name, held_out in sets.items()]


def _open(stack: ExitStack) -> tuple[Display, Background]:
    stack.callback(release_memory)
    return stack.enter_context(closing(Display())), stack.enter_context(closing(Background()))


def _collector(config: Config, inputs: Inputs, engine: Engine, background: Background) -> Collector:
    return Collector(engine, SingleTurn(inputs.grader), background, config.seed, inputs.source.stop_ids)


def _assemble(config: Config, stack: ExitStack) -> Loop:
    display, background = _open(stack)
    folder = stack.enter_context(closing(RunFolder(config)))
    inputs = read_inputs(config, stack)
    display.prompt(inputs.train[0], inputs.codec.verbatim(inputs.train[0].ids))
    if "checkpoint" in config.model_fields_set:
        log.warning("`checkpoint` has no effect yet: the model is saved at the end, and a run cannot resume.")

    if config.on_ray:
        roles = on_ray.start_roles(config, inputs, folder.path, stack)
    else:
        roles = embedded.start_roles(config, inputs, background)
    stack.callback(background.cancel_all)  # While what its tasks talk to is still there.
    versions = {name: version(name) for name in ("treadle", "torch", "transformers")}
    folder.begin({"steps": inputs.steps, **roles.facts, "versions": versions})
    display.say(
        f"Training {config.model} on {_layout(config, roles.facts['device'])} in {roles.facts['precision']}: "
        f"{inputs.steps} steps of {config.batch.prompts} prompts x {config.batch.samples} samples, "
        f"from {len(inputs.train)} prompts."
    )
    collector = _collector(config, inputs, roles.engine, background)
    health = Health(config, inputs.steps, roles.facts["precision"])
    return Loop(
        steps=inputs.steps,
        rollout=Rollout(collector, Shuffled(inputs.train, config.seed), config.batch, config.sampling),
        evaluation=Evaluation(collector, inputs.held_out, config.evaluation),
        algorithm=Grpo(config.algorithm, config.batch.updates, roles.reference),
        learner=roles.learner,
        transport=roles.transport,
        record=Recorder(config, inputs.steps, inputs.codec, folder, display, health),
    )


def _layout(config: Config, device: str) -> str:
    pools = [f"{config.roles[pool[0]].devices} for {' and '.join(pool)}" for pool in config.pools]
    return f"Ray ({device}: {', '.join(pools)})" if config.on_ray else device
