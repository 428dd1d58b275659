"""Whether the run that a folder holds is the one that is being asked for. No weights are loaded to decide it."""

from treadle.checkpoint.store import CheckpointStore
from treadle.config import Config, load_config
from treadle.config.serialize import changes
from treadle.errors import InputError
from treadle.runs.folder import RunFolder


def check_resume(config: Config, steps: int, fingerprint: str, folder: RunFolder) -> bool:
    """Refuses to carry on a different run. Returns whether it has already finished."""
    facts, where = folder.facts(), config.output_dir
    finished = facts["steps"] if facts.get("finished") and (folder.path / "model").is_dir() else 0
    checkpoint = CheckpointStore(folder.path).newest(lambda checkpoint: checkpoint) if finished != steps else None
    if checkpoint:
        before, data = load_config(checkpoint.run["config"]), checkpoint.run["data"]
    elif (folder.path / "config.yaml").exists():
        before, data = load_config(folder.path / "config.yaml"), facts.get("data")
    else:
        return False
    differences = changes(before, config)
    if data != fingerprint:
        differences.append(
            f"the rows of {', '.join(config.data.train_sources)}, or the prompts that they make, are not the same"
        )
    if differences and not config.checkpoint.allow_changes:
        carry_on = "carry it on" if checkpoint or finished else "start it again"
        raise InputError(
            f"output_dir: {where} holds a run that differs from this one:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + f"Choose another output_dir, or add --allow-changes to {carry_on} with these changes."
        )
    done = max(finished, checkpoint.step if checkpoint else 0)
    if done > steps:
        raise InputError(f"steps is {steps}, but the run in {where} has already trained for {done}.")
    if 0 < finished < steps and not checkpoint:
        raise InputError(f"The run in {where} has no checkpoint to go on from. Start another with model={where}/model.")
    return finished == steps
