"""What the guard does about trouble: which checkpoint the run goes back to, and at what learning rate.

The later checkpoints go first, and the decision is recorded last. A run that dies in between resumes from the good
checkpoint with its old rate, meets the same trouble, and decides the same.
"""

from collections.abc import Sequence
from typing import Any

from treadle.checkpoint.manager import CheckpointManager
from treadle.config import Config
from treadle.config.optimizer import OptimizerConfig
from treadle.errors import RunError
from treadle.runs.explain.detectors import Trouble
from treadle.runs.explain.history import History
from treadle.runs.folder import RunFolder
from treadle.runs.guard import LAG, Guard
from treadle.runs.logs import Line
from treadle.trainer.rank import learning_rate

LOWER = 0.25  # Of the rate that did the harm.


def go_back(
    trouble: Trouble, guard: Guard, config: Config, steps: int, checkpoints: CheckpointManager, folder: RunFolder
) -> Line:
    """Returns the decision. Until they start again, the workers still hold the spoilt weights."""
    now = guard.history.step
    try:
        to = _checkpoint_before(trouble, guard.history, config, checkpoints.store.steps())
        checkpoints.store.keep_only(range(to + 1))
        kept = folder.abandon(len(guard.decisions) + 1)
        where = f"step {to}" if to else "the start"
        decision: Line = {"step": now, "action": "rewind" if guard.rewinds_left else "stop", "to": to}
        if guard.rewinds_left:
            rate, decision["optimizer"] = _lowered(trouble, guard, config.optimizer, to, steps)
            outcome = f"The run goes back to {where}, and on with a learning rate of {rate:.3g}."
        else:
            outcome = f"The run stops, with the model of {where}."
        message = f"{trouble} {outcome} The logs up to step {now} are in {kept}."
        guard.record(decision := decision | {"trouble": vars(trouble), "folder": kept, "message": message})
    except OSError as error:
        raise RunError(
            f"The guard cannot go back: {error.filename}: {error.strerror}. The same command resumes."
        ) from None
    return decision


def lowered_rates(decisions: Sequence[Line], optimizer: OptimizerConfig) -> dict[str, Any]:
    """As overrides. A rate that the user has since lowered further stays."""
    rates: dict[str, float] = next((it["optimizer"] for it in reversed(decisions) if "optimizer" in it), {})
    lowered = {f"optimizer.{key}": min(rate, getattr(optimizer, key)) for key, rate in rates.items()}
    return lowered | ({"optimizer.warmup": 0} if rates else {})


def _checkpoint_before(trouble: Trouble, history: History, config: Config, stored: Sequence[int]) -> int:
    """The weights that sampled the first bad step were already spoilt, so those of the step before that are wanted."""
    good = trouble.step - (1 if trouble.kind == "held_out_drop" else 2 + config.rollout.staleness)
    lr = history["lr"]
    jumps = lr.steps[1:][(lr.values[1:] > 3 * lr.values[:-1]) & (lr.values[:-1] > 0)]
    good = min([good, *(int(step) - 1 for step in jumps if step > good - LAG)])  # The harm may take some steps to show.
    if earlier := [step for step in stored if step <= good]:
        return earlier[-1]
    # A slow decline can have begun before all that are kept. The oldest is then better than to lose the whole run.
    was_pruned = 0 < config.checkpoint.every <= good
    return stored[0] if stored and was_pruned and stored[0] <= history.step - LAG else 0


def _lowered(
    trouble: Trouble, guard: Guard, optimizer: OptimizerConfig, to: int, steps: int
) -> tuple[float, dict[str, float]]:
    """The next step's rate, and the ends of the schedule that gives it. It is no higher than that of the checkpoint's
    own step, which is known to be safe. The logs know the rates even where a resume has changed the config."""
    optimizer = optimizer.model_copy(
        update={key.partition(".")[2]: it for key, it in lowered_rates(guard.decisions, optimizer).items()}
    )
    logged = dict(zip(guard.history["lr"].steps.tolist(), guard.history["lr"].values.tolist(), strict=True))
    safe, harmful = (logged.get(it, learning_rate(optimizer, it, steps)) for it in (to or 1, max(trouble.step - 1, 1)))
    planned = learning_rate(optimizer.model_copy(update={"warmup": 0}), to + 1, steps)
    rate = min(safe, LOWER * harmful, planned)
    scale = rate / planned if planned else 1
    return rate, {"lr": scale * optimizer.lr, "min_lr": scale * optimizer.min_lr}
