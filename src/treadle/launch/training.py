"""Keeps the loop going through resumes, preemptions and lost workers.

The body of a user's loop runs once a step, and must not see a recovery. So every call that it makes on the `Loop` goes
into a journal, and after all the workers have started again from a checkpoint, the calls since then are replayed.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from treadle.algorithms.grpo import Algorithm
from treadle.checkpoint.description import HAS_TEMPLATE, with_image_processor, with_template
from treadle.config import Config
from treadle.errors import Diverged, InputError, OutOfMemory, Preempted, RunError, WentBack, WorkerLost
from treadle.launch.assembly import make_loop, start_collector, users_code
from treadle.launch.inputs import Inputs
from treadle.launch.resume import check_resume
from treadle.launch.rewind import go_back, lowered_rates
from treadle.launch.roles import Roles, start_roles
from treadle.launch.stores import own_store, reaching
from treadle.loop import Loop, checked_state
from treadle.model.loading import describe
from treadle.records import Group, Outcome, Prompt
from treadle.runs.display import Display
from treadle.runs.explain import signs_of
from treadle.runs.explain.detectors import Trouble
from treadle.runs.folder import Result, RunFolder
from treadle.runs.guard import Guard
from treadle.runs.sources import SourceLog
from treadle.runtime.workers import Restarts
from treadle.system.preemption import Preemption

log = logging.getLogger(__name__)

T = TypeVar("T")


class Training:
    def __init__(self, inputs: Inputs, folder: RunFolder, display: Display) -> None:
        self._inputs = inputs
        self._folder = folder
        self._display = display
        self._restarts = Restarts(inputs.config.recovery.restarts)
        self._preemption = Preemption()
        self._overrides: dict[str, object] = {}  # For restarts: the kind of device, and remedies for a lack of memory.
        self._first_state = checked_state(inputs.algorithm.state_dict(), "state_dict()")
        self._sources = SourceLog(folder.logs, users_code(inputs))
        signs = signs_of(task.rewards for task in inputs.config.tasks.values())
        self._guard = Guard(inputs.config.guard, folder.logs, signs)
        self._changed = False  # Whether this command resumes with other settings or data.
        self._description: dict[str, bytes] = {}  # Made once: the template's file may be edited during the run.
        self._stack = contextlib.ExitStack()
        self._journal: list[tuple[int, Callable[[Loop], Any]]] = []  # Each call, with the number of its step.
        self._journal_start = 0  # The step that it goes on from.
        self._caught_up = False  # Whether the present workers have loaded the checkpoint and replayed the journal.
        self._fresh = False  # Whether the body has sampled since it last learned.
        self._failed = False
        self.roles: Roles | None = None
        self.loop: Loop | None = None
        self.step = 0  # The one that is under way, or 0 before the first and after the last.
        self.state: dict[str, Any] = {}  # The user's.
        self.result: Result | None = None
        self.gateway: str | None = None

    def start(self) -> None:
        """Load the model, unless the run has already finished."""
        inputs, steps = self._inputs, self._inputs.data.steps
        with reaching():
            finished = check_resume(inputs, self._folder)
        if finished:
            done = f"The run in {self._folder.name} has already finished its {steps} steps."
            self._display.say(f"{done} To extend it, ask for more.", "bold")
            self._note_stale_result()
            self.result = self._folder.result()
        else:
            self._folder.take_over()
            self._changed = bool(self._folder.changes)
            self._description = with_template(describe(inputs.source), inputs.config.data.template)
            if inputs.config.data.image and (reader := inputs.codec.image_reader):
                self._description = with_image_processor(self._description, reader.settings)
            inputs.show_first_prompt(self._display)
            self._start_workers()

    def steps(self) -> Iterator[int]:
        """Their numbers. If an earlier iteration was left in the middle of a step, this one carries on from there."""
        if self.result:
            return
        with self._preemption.listening():
            self._begin()
            self._end_open_step(last=False)
            while self._guard_lets_go_on() and self.step <= self._inputs.data.steps:
                self._call(lambda _: self._preemption.check())
                yield self.step
                if self.result:
                    return
                self._end_step(last=False)
        self.finish()

    def sample(self, rows: Sequence[object] | None) -> list[Group]:
        prompts = None if rows is None else self._prompts(rows)
        self._fresh = True
        return self._record(lambda loop: loop.sample(prompts))

    def learn(self, groups: Sequence[Group]) -> Outcome:
        self._note_reuse(groups)
        latest = self.loop.sampled[-1].groups if self.loop and self.loop.sampled else []
        if list(map(id, groups)) == list(map(id, latest)):  # A replay samples again, so these need not be kept.
            return self._record(lambda loop: loop.learn(loop.sampled[-1].groups))
        return self._record(lambda loop: loop.learn(groups))

    def finish(self) -> Result:
        if self.result is None:
            with self._preemption.listening():
                self._begin()
                self._end_open_step(last=True)
                self.result = self._call(Loop.finish)
            self.step = 0
        return self.result

    def leave(self, error: BaseException | None) -> None:
        """A loop that was left with `break` ends in good order. After an error, only a save under way is awaited."""
        if self.step and error is None and not self._failed:
            self.finish()
        elif self.loop and isinstance(error, Exception):
            with contextlib.suppress(WorkerLost):
                self.loop.checkpoints.wait()

    def stop(self) -> None:
        self.loop = self.roles = None
        self._caught_up = False
        self._stack.close()

    def _note_stale_result(self) -> None:
        folder = self._folder
        for change in (*(f"{it}." for it in folder.changes), *self._sources.edits()):
            log.warning(f"{change} The finished run is from before that. To train anew, choose another output_dir.")
        if self._inputs.config.data.template and not folder.facts().get(HAS_TEMPLATE):
            log.warning("Its model/ has the base model's chat template. `treadle export` writes that of data.template.")

    def _begin(self) -> None:
        if not self.step:
            progress = self._call(lambda loop: loop.progress)
            self.step, self._journal_start = progress.step + 1, progress.step
            self.state = copy.deepcopy(progress.state.get("loop", {}))

    def _guard_lets_go_on(self) -> bool:
        """It may first take the run back, which starts the workers again as a recovery does."""
        while not self._stopped_by_guard() and (trouble := self._guard.check()):
            self._call(functools.partial(self._go_back, trouble))
            self._begin()
        if stopped := self._stopped_by_guard():
            self._display.say("The guard has stopped this run. To go on, change its settings, or guard's.", "bold")
        return not stopped

    def _go_back(self, trouble: Trouble, loop: Loop) -> None:
        with contextlib.suppress(WorkerLost):  # All are about to start again anyway.
            loop.checkpoints.wait()
        decision = go_back(trouble, self._guard, self._inputs.config, loop.steps, loop.checkpoints, self._folder)
        log.warning(decision["message"], extra={"event": f"guard_{decision['action']}"})
        self.stop()
        self.step, self._journal, self._changed = 0, [], False

    def _give_up_step(self, error: Diverged) -> NoReturn:
        """Nothing can be sampled, so no detector would ever see this trouble."""
        if self._guard.config.action == "warn" or not (self.loop and self.loop.version):
            raise error
        self._go_back(Trouble("overflow", self.loop.version + 1, "The model's logits are not finite."), self.loop)
        self._failed = False
        raise WentBack("The guard has gone back from the middle of a step. The same command carries on.") from None

    def _stopped_by_guard(self) -> bool:
        guard = self._guard
        if guard.config.action == "warn" or self._changed or not (decisions := guard.decisions):
            return False
        return (decisions[-1]["action"], decisions[-1]["to"]) == ("stop", self.step - 1) and not guard.rewinds_left

    def _end_open_step(self, last: bool) -> None:
        """A step that has not learned does not count."""
        if self._call(lambda loop: bool(loop.learned)):
            self._end_step(last)

    def _end_step(self, last: bool) -> None:
        step, state = self.step, checked_state(self.state, "step.state")
        last = last or step == self._inputs.data.steps

        def end(loop: Loop) -> int:
            if loop.step == step:  # Otherwise a worker was lost after this step's own checkpoint.
                loop.end_step(state, last)
            return loop.checkpoints.saved

        self._journal_start = self._record(end)
        self._journal = [(number, call) for number, call in self._journal if number > self._journal_start]
        self.step += 1

    def _prompts(self, rows: Sequence[object]) -> list[Prompt]:
        inputs = self._inputs
        reader, tasks = inputs.data.reader, inputs.config.tasks
        assert reader
        prompts = [reader.given(row, number) for number, row in enumerate(rows, 1)]
        for prompt in prompts:
            task = tasks.get(prompt.source)
            if not task or (inputs.config.rewarded and not (task.rewarded or task.teacher or inputs.config.scorers)):
                raise InputError(
                    f"{prompt.file}:{prompt.line}: this row is of none of the mixture's sources, so it needs `rewards` "
                    "for the whole run. A group's `prompt` keeps its source."
                )
            if inputs.config.servers and reader.needed(prompt) + reader.max_tokens > inputs.lengths.expected:
                raise InputError(
                    f"{prompt.file}:{prompt.line}: this prompt of {len(prompt.ids)} tokens is longer than any that "
                    "the servers were started for. Set data.max_prompt_tokens to make room."
                )
        if prompts:
            inputs.grader.check(prompts)
        return prompts

    def _note_reuse(self, groups: Sequence[Group]) -> None:
        turns = [turn for group in groups for episode in group.episodes for turn in episode.turns if turn.versions]
        version = self.loop.version if self.loop else 0
        stale = any(not self._fresh or turn.versions[0] < version for turn in turns)
        self._fresh = False
        if stale and isinstance(self._inputs.algorithm, Algorithm) and self._inputs.config.correction == "none":
            log.warning(
                "step.learn was given groups that earlier weights sampled, and treats them as on-policy. "
                "Set algorithm.correction to weigh them, or batch.updates for clipped updates within one call."
            )

    def _record(self, call: Callable[[Loop], T]) -> T:
        result = self._call(call)
        self._journal.append((self.step, call))
        return result

    def _call(self, call: Callable[[Loop], T]) -> T:
        if self._failed:
            raise RunError("This run has failed. Make a new Run, which resumes from the last checkpoint.")
        self._failed = True  # Until the call returns: an error can leave the step half done.
        while True:
            try:
                result = call(self._ready_loop())
            except WorkerLost as lost:
                self._give_up_workers(lost)
            except Diverged as error:
                self._give_up_step(error)
            except Preempted:
                self._save_and_exit()
            else:
                self._failed = False
                return result

    def _ready_loop(self) -> Loop:
        loop = self.loop or self._start_workers()
        if not self._caught_up:
            loop.restore(self._first_state)
            restored = loop.progress.step
            if self.step and restored < self._journal_start:
                raise RunError(f"Only the checkpoint of step {restored} is sound. The same command resumes from it.")
            loop.begin()
            for number, call in self._journal:
                if number > restored:
                    call(loop)
            self._caught_up = True
        return loop

    def _start_workers(self) -> Loop:
        inputs, stack = self._inputs, self._stack
        config = inputs.config.updated(self._overrides | lowered_rates(self._guard.decisions, inputs.config.optimizer))
        if mirror := self._folder.mirror:
            with reaching():
                mirror.reach(config.checkpoint.timeout, lambda: bool(self._preemption.asked))
        self.roles = start_roles(config, [*config.role_table.values()], inputs.lengths, self._restarts, stack, inputs)
        facts = self.roles.facts
        if config.distributed and facts["device"] != "cpu":  # If its GPUs are lost, a run waits for others.
            self._overrides["ray.device"] = "gpu"
        self._display.say(
            f"Training {config.model} on {_layout(config, facts['device'])} in {facts['precision']}: "
            f"{inputs.data.steps} steps of {config.batch.prompts} prompts x {config.batch.samples} samples, "
            f"from {len(inputs.data.train or ())} prompts."
        )
        collector, self.gateway = start_collector(
            inputs, self.roles, self._display, stack, self._folder.path, self._check_preemption
        )
        if self.gateway:
            self._display.say(f"The gateway is at {self.gateway}")
        self.loop = make_loop(
            inputs,
            self.roles,
            collector,
            self._folder,
            self._display,
            self._description,
            self._sources,
            self._guard,
            stack,
        )
        return self.loop

    def _check_preemption(self) -> None:
        if not (self.loop and self.loop.learned):  # Then the weights are past the last step, so this one must end.
            self._preemption.check()

    def _give_up_workers(self, lost: WorkerLost) -> None:
        self.leave(lost)
        if self._preemption.asked:
            self._exit()
        self._restarts.allow(lost, "all the workers start again, from the last checkpoint.")
        if isinstance(lost, OutOfMemory):
            self._overrides |= {f"train.{key}": value for key, value in lost.remedy.items()}
        self.stop()

    def _save_and_exit(self) -> NoReturn:
        assert self.loop
        with contextlib.suppress(WorkerLost):
            self.loop.save()
            self.loop.checkpoints.wait()
        self._exit()

    def _exit(self) -> NoReturn:
        saved = self.loop.checkpoints.saved if self.loop else 0
        with contextlib.suppress(OSError):
            saved = max(own_store(self._folder).steps(), default=0)
        message = f"Stopped. The same command {f'resumes after step {saved}' if saved else 'starts again'}."
        self._display.say(message, "bold")
        self._folder.events.add("preempted", message)
        self._preemption.leave()


def _layout(config: Config, device: str) -> str:
    pools = [f"{config.roles[pool[0]].workers} for {' and '.join(pool)}" for pool in config.pools]
    launcher = "Ray" if config.on_ray else config.launcher
    return f"{launcher} ({device}: {', '.join(pools)})" if config.distributed else device
