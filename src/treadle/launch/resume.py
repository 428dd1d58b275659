"""Whether the run that a folder holds is the one that a config describes."""

from collections.abc import Mapping
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import load_config
from treadle.config.data import LegacyData
from treadle.config.objects import with_texts
from treadle.config.serialize import changes
from treadle.errors import InputError
from treadle.launch.branch import check_branch
from treadle.launch.data import read_data
from treadle.launch.inputs import Inputs, usable_context
from treadle.launch.stores import own_store
from treadle.runs.folder import RunFolder
from treadle.runs.pinned import without_run


def check_resume(inputs: Inputs, folder: RunFolder) -> bool:
    """Refuses to carry on a different run. Returns whether it has already finished."""
    config, steps = inputs.unpinned, inputs.data.steps
    facts: Mapping[str, Any] = folder.facts()
    where = config.output_dir
    finished = facts["steps"] if facts.get("finished") and (folder.path / "model").is_dir() else 0
    checkpoint = own_store(folder).newest(lambda checkpoint: checkpoint) if finished != steps else None
    begun = (folder.path / "config.yaml").exists()
    inherited = checkpoint and checkpoint.step == facts.get("parent", {}).get("step")  # It has its parent's settings.
    if checkpoint and inherited:
        check_branch(inputs, checkpoint)
    if checkpoint and not (inherited and begun):
        before, facts = load_config(checkpoint.run["config"]), checkpoint.run
    elif begun:
        before = load_config(folder.path / "config.yaml")
    else:
        return False
    differences = changes(*(with_texts(it, without_run) for it in (before, config)))
    differences += _data_changes(inputs, facts, folder)
    if differences and not (config.checkpoint.allow_changes or (inherited and not begun)):
        carry_on = "carry it on" if checkpoint or finished else "start it again"
        listed = "".join(f"  {difference}\n" for difference in differences)
        if checkpoint and config.checkpoint.to:
            raise InputError(
                f"checkpoint.to: {config.checkpoint.to} holds a run that differs from this one:\n{listed}"
                "Choose another URL and output_dir, or add --allow-changes to carry it on with these changes."
            )
        raise InputError(
            f"output_dir: {where} holds a run that differs from this one:\n{listed}"
            f"Choose another output_dir, or add --allow-changes to {carry_on} with these changes. "
            "--restart sets that run aside, and begins anew."
        )
    folder.changes |= dict.fromkeys(differences, "changed_setting")
    done = max(finished, checkpoint.step if checkpoint else 0)
    if done > steps:
        raise InputError(f"steps is {steps}, but the run in {where} has already trained for {done}.")
    if 0 < finished < steps and not checkpoint:
        raise InputError(f"The run in {where} has no checkpoint to go on from. Start another with model={where}/model.")
    return finished == steps


def _data_changes(inputs: Inputs, stored: Mapping[str, Any], folder: RunFolder) -> list[str]:
    """Those that are the user's doing. Where only Treadle has changed, there is a note."""
    train, files = inputs.data.train, ", ".join(inputs.config.data.train_sources)
    assert train
    if stored.get("data") == train.fingerprint:
        return []
    if stored.get("rows") == train.rows_fingerprint:
        return [f"the prompts that the rows of {files} make are not the same: the template, tokenizer or images differ"]
    if "rows" not in stored and stored.get("data", "") == _legacy_fingerprint(inputs):
        note = f"some prompts are corrected. {files} is unchanged, but the Treadle that began this run misread it"
        folder.changes[note] = "changed_prompts"
        return []
    return [f"the rows of {files}, or the prompts that they make, are not the same"]


def _legacy_fingerprint(inputs: Inputs) -> str | None:
    """What version 0.1 would have stored for the training data."""
    data = LegacyData.model_construct(**dict(inputs.config.data))
    config = inputs.config.model_copy(update={"data": data})
    context = usable_context(config, inputs.source, *inputs.scorers.values())
    try:
        train = read_data(config, inputs.source, ChatTokenizer(inputs.source.tokenizer, data), context).train
    except InputError:
        return None
    return train.fingerprint if train else None
