"""The Python interface: `train`, `evaluate` and `Run`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from treadle.accelerator.device import release_memory
from treadle.algorithms.metrics import held_out_divergence
from treadle.config import Config, ConfigSource, load_config
from treadle.errors import InputError, RunError
from treadle.launch import embedded
from treadle.launch.checks import as_teacher
from treadle.launch.inputs import read_inputs
from treadle.launch.sampling import start_sampling
from treadle.launch.training import Training
from treadle.rollout.collector import Evaluation
from treadle.runs.display import Display
from treadle.runs.folder import Result, RunFolder
from treadle.runs.health import always_fails
from treadle.runs.metrics import describe_eval
from treadle.system.threads import Background
from treadle.trainer.scorer import LocalScorer, offloaded
from treadle.trainer.torch.rank import load_frozen


class Run:
    """One training run, in stages. As a context manager it starts on entry and closes on exit."""

    def __init__(self, config: ConfigSource, overrides: Sequence[str] = ()) -> None:
        self.config: Config = load_config(config, overrides)
        self._stack = ExitStack()
        self._started = False
        self.base_url: str | None = None  # Of its gateway, once it has started one.
        self._training: Training | None = None

    def start(self) -> Self:
        """Check every input, then load the model. Nothing is left running if that fails."""
        if not self._started:
            with ExitStack() as stack:
                display, folder = _display(stack), stack.enter_context(closing(RunFolder(self.config)))
                training = Training(self.config, read_inputs(self.config, stack), folder, display)
                stack.callback(training.stop)
                training.start()
                self._training, self.base_url = training, training.gateway
                self._stack, self._started = stack.pop_all(), True
        return self

    def train(self) -> Result:
        """Train for the steps that are left, and save the model. It starts the run if need be."""
        self.start()
        if self._training is None:
            raise RunError("This run has already trained, or is closed. Make a new Run.")
        training, self._training = self._training, None
        return training.run()

    def close(self) -> None:
        """Stop the workers and free the model. It is safe to call at any time, and twice."""
        self._training = None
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
    if not config.data.eval_sets:
        raise InputError("data.eval is not set, so there is nothing to evaluate on.")
    with ExitStack() as stack:
        display, background = _display(stack), stack.enter_context(closing(Background()))
        inputs = read_inputs(config, stack, training=False)
        display.prompt(inputs.first, inputs.codec.verbatim(inputs.first.ids))
        student = LocalScorer(backend := load_frozen(config, config.model), config.sampling.temperature)
        if config.teacher:
            student.teacher = offloaded(load_frozen(config, config.teacher.model), config.sampling.temperature)
        if engine := embedded.start_engine(config, inputs, background, backend.policy):
            engine.publish(0)
        stack.callback(background.cancel_all)
        sampler, _ = start_sampling(config, inputs, engine, background, stack)
        display.phase("eval")
        sets = dict(Evaluation(sampler, inputs.data.held_out, config.evaluation).collect())
        if engine:
            engine.release()  # A teacher needs the cache's room.
        teacher = as_teacher(student.teacher, config, inputs.source, inputs.teacher)
        divergences = held_out_divergence(inputs.algorithm.divergence, sets, student, teacher) if teacher else {}
    groups = [group for held_out in sets.values() for group in held_out]
    for label in groups[0].episodes[0].failures:
        if all(label in episode.failures for group in groups for episode in group.episodes):
            raise RunError(always_fails(label, groups))
    return [describe_eval(0, name, held_out, config.eval, divergences.get(name)) for name, held_out in sets.items()]


def _display(stack: ExitStack) -> Display:
    stack.callback(release_memory)
    return stack.enter_context(closing(Display()))
