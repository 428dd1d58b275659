"""Assembles the loop from its parts, and does so again when a worker is lost that cannot be replaced alone."""

from contextlib import ExitStack, closing
from importlib.metadata import version

from treadle.algorithms.models import Models
from treadle.checkpoint.manager import CheckpointManager, Contents
from treadle.checkpoint.store import CheckpointStore
from treadle.config import Config
from treadle.config.serialize import resolved
from treadle.errors import OutOfMemory, Preempted, WorkerLost
from treadle.launch import embedded, on_ray
from treadle.launch.checks import as_teacher
from treadle.launch.inputs import Inputs
from treadle.launch.plan.settling import changed
from treadle.launch.resume import check_resume
from treadle.launch.roles import Roles
from treadle.launch.sampling import start_sampling
from treadle.loop import Loop
from treadle.model.loading import describe
from treadle.rollout.collector import Evaluation
from treadle.rollout.steps import Draws, Rollout
from treadle.runs.display import Display
from treadle.runs.folder import Result, RunFolder
from treadle.runs.recorder import Recorder
from treadle.runtime.workers import Restarts
from treadle.system.preemption import Preemption
from treadle.system.threads import Background


class Training:
    def __init__(self, config: Config, inputs: Inputs, folder: RunFolder, display: Display) -> None:
        self._config = config
        self._remedies: dict[str, int | bool] = {}  # Keys of `train`, since a rank ran out of memory.
        assert inputs.data.train
        self._inputs, self._train = inputs, inputs.data.train
        self._folder = folder
        self._display = display
        self._restarts = Restarts(config.recovery.restarts)
        self._preemption = Preemption()
        self._stack = ExitStack()
        self._loop: Loop | None = None
        self.gateway: str | None = None

    def start(self) -> None:
        """Load the model, unless the run has already finished."""
        config, inputs = self._config, self._inputs
        if check_resume(config, inputs.data.steps, self._train.fingerprint, self._folder):
            self._display.say(
                f"The run in {config.output_dir} has already finished its {inputs.data.steps} steps. "
                "To extend it, ask for more.",
                "bold",
            )
            return
        self._display.prompt(inputs.first, inputs.codec.verbatim(inputs.first.ids))
        self._start_roles()

    def run(self) -> Result:
        while self._loop:
            try:
                with self._preemption.listening():
                    return self._loop.run()
            except WorkerLost as lost:
                if not self._preemption.asked:
                    self._restart(lost)
                    continue
            except Preempted:
                pass
            saved = self._loop.checkpoints.saved
            message = f"Stopped. The same command {f'resumes after step {saved}' if saved else 'starts again'}."
            self._display.say(message, "bold")
            self._folder.events.add("preempted", message)
            self._preemption.leave()
        return self._folder.result()

    def stop(self) -> None:
        self._loop = None
        self._stack.close()

    def _restart(self, lost: WorkerLost) -> None:
        self._restarts.allow(lost, "all the workers start again, from the last checkpoint.")
        if isinstance(lost, OutOfMemory):
            self._remedies |= lost.remedy
        self.stop()
        try:
            self._start_roles()
        except WorkerLost as again:
            self._restart(again)

    def _start_roles(self) -> None:
        config, inputs, stack = changed(self._config, train=self._remedies), self._inputs, self._stack
        background = stack.enter_context(closing(Background()))
        if config.on_ray:
            roles = on_ray.start_roles(config, inputs, self._folder, self._restarts, stack)
        else:
            roles = embedded.start_roles(config, inputs, background, stack)
        stack.callback(background.cancel_all)  # While what its tasks talk to is still there.
        self._display.say(
            f"Training {config.model} on {_layout(config, roles.facts['device'])} in {roles.facts['precision']}: "
            f"{inputs.data.steps} steps of {config.batch.prompts} prompts x {config.batch.samples} samples, "
            f"from {len(self._train)} prompts."
        )
        self._loop = self._assemble(roles, background)
        stack.callback(self._loop.checkpoints.close)

    def _assemble(self, roles: Roles, background: Background) -> Loop:
        config, inputs, folder = self._config, self._inputs, self._folder
        versions = {name: version(name) for name in ("treadle", "torch", "transformers")}
        facts = {"steps": inputs.data.steps, "data": self._train.fingerprint, **roles.facts, "versions": versions}
        run = {"config": resolved(config), "backend": config.train.backend, "base": config.portable.model, **facts}
        contents, store = Contents(run, describe(inputs.source)), CheckpointStore(folder.path)
        sampler, registry = start_sampling(
            config, inputs, roles.engine, background, self._stack, folder.path, self._preemption.check
        )
        self.gateway = registry.gateway
        if self.gateway:
            self._display.say(f"The gateway is at {self.gateway}")
        draws, teacher = (
            Draws(self._train.shuffled(config.seed)),
            as_teacher(roles.teacher, config, inputs.source, inputs.teacher),
        )
        descriptions = ({"adapter": inputs.adapter} if inputs.adapter else {}) | {"model": contents.description}
        return Loop(
            steps=inputs.data.steps,
            rollout=Rollout(
                sampler,
                draws,
                config.batch,
                config.sampling,
                config.algorithm,
                config.rollout.staleness,
                inputs.data.steps,
            ),
            evaluation=Evaluation(sampler, inputs.data.held_out, config.evaluation),
            algorithm=inputs.algorithm,
            models=Models(roles.learner, roles.reference, teacher),
            transport=roles.transport,
            checkpoints=CheckpointManager(
                config.checkpoint, config.recovery.silence, store, roles.state, contents, folder.logs
            ),
            record=Recorder(config, facts, descriptions, inputs.codec, folder, self._display),
        )


def _layout(config: Config, device: str) -> str:
    pools = [f"{config.roles[pool[0]].workers} for {' and '.join(pool)}" for pool in config.pools]
    return f"Ray ({device}: {', '.join(pools)})" if config.on_ray else device
