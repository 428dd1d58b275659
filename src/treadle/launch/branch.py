"""`--from`: a new run that starts with a copy of another's checkpoint, and from then on resumes like any other."""

import functools
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoint.plugin import open_tensors
from treadle.checkpoint.store import INDEX, NAME, Checkpoint, Corrupt, open_checkpoint
from treadle.config import Config, load_config
from treadle.config.roles import TrainConfig
from treadle.errors import InputError
from treadle.launch.inputs import Inputs
from treadle.launch.references import RunReference
from treadle.launch.stores import as_folder, own_store
from treadle.model.loading import find_model
from treadle.runs.folder import RunFolder
from treadle.runs.pinned import without_run
from treadle.system.files import flush, write_files
from treadle.system.urls import copy_file, is_url

_ARCHITECTURE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)


@dataclass(frozen=True)
class Parent:
    run: Path  # Or the checkpoint's own folder, if that stands alone.
    checkpoint: Checkpoint
    name: str  # Its URL, or else that folder.


def find_parent(
    start_from: str, folder: RunFolder, restart: bool, storage: bytes | None, stack: ExitStack
) -> Parent | None:
    """None if the folder holds that branch already, whatever has become of its parent."""
    asked, facts = RunReference.parse(start_from), {} if restart else folder.facts()
    name = start_from.removesuffix(f"@{asked.step}").rstrip("/") if is_url(start_from) else str(asked.path)
    if (known := facts.get("parent")) and known["run"] == name and asked.step in (None, known["step"]):
        return None
    if "steps" in facts:
        held = f"a branch of {known['run']}@{known['step']}" if known else f"a run that is no branch of {start_from}"
        if folder.mirror and folder.mirrored:
            raise InputError(
                f"checkpoint.to: {folder.mirror.url} holds {held}. Choose another URL and output_dir for the new "
                "branch, or leave --from out to resume that run."
            )
        raise InputError(
            f"output_dir: {folder.name} holds {held}. Choose another output_dir for the new branch, "
            "add --restart to set that run aside, or leave --from out to resume it."
        )
    try:
        asked = RunReference.parse(stack.enter_context(as_folder(start_from)))
        return Parent(asked.path, asked.checkpoint(functools.partial(_read_through, storage)), name)
    except (InputError, OSError) as error:
        raise InputError(f"--from: {error}") from None


def _read_through(storage: bytes | None, checkpoint: Checkpoint) -> Checkpoint:
    """Tensors are checked only as they are read, and a branch would have no earlier checkpoint to fall back on."""
    for index in (name for name in checkpoint.files if Path(name).name == INDEX):
        stored = open_tensors(checkpoint.path / index.removesuffix(INDEX), storage)
        for name in stored.specs:
            stored.whole(name)
    return checkpoint


def check_branch(inputs: Inputs, checkpoint: Checkpoint) -> None:
    """Refuses the changes that the checkpoint's tensors would not fit."""
    before, now = load_config(checkpoint.run["config"]), inputs.unpinned
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        write_files(Path(scratch), checkpoint.description())
        shape = find_model(scratch, now.trust_remote_code, needs_tokenizer=False).config
    theirs, ours = (
        {f"the model's {key}": getattr(it, key, None) for key in _ARCHITECTURE} | _what_trains(config)
        for it, config in ((shape, before), (inputs.source.config, now))
    )
    if changed := [key for key in ours if key in theirs and ours[key] != theirs[key]]:
        differences = "".join(f"  {key} was {theirs[key]} and is {ours[key]}\n" for key in changed)
        weights = checkpoint.path if isinstance(checkpoint.path, Path) else "its `treadle export`"
        raise InputError(
            f"--from: a branch goes on with its parent's weights and optimizer, but\n{differences}"
            f"To start a new run from the weights alone, leave --from out and set model={weights}."
        )
    if checkpoint.step > inputs.data.steps:
        raise InputError(f"steps is {inputs.data.steps}, but it counts the {checkpoint.step} of the parent too.")
    bases = [without_run(config.trainer.model) for config in (before, now)]
    if now.train.lora and bases[0] != bases[1] and not now.checkpoint.allow_changes:
        raise InputError(
            f"--from: the parent's adapters belong to the model {bases[0]}, and `model` is {bases[1]}. "
            "If those are the same weights, add --allow-changes."
        )


def _what_trains(config: Config) -> dict[str, object]:
    settings: dict[str, object] = {}
    for role in config.roles_that("trains"):
        train = role.section
        assert isinstance(train, TrainConfig)
        own = {"head": train.head, "vision": train.vision, "lora": "set" if train.lora else "not set"}
        own |= (
            {"lora.rank": str(train.lora.rank), "lora.targets": str(sorted(train.lora.targets))} if train.lora else {}
        )
        settings |= {f"{role.key}.{key}": value for key, value in own.items()}
    critic = {"critic.optimizer.name": config.critic.optimizer.name} if config.critic else {}
    return settings | critic | {"optimizer.name": config.optimizer.name}


def adopt(parent: Parent, folder: RunFolder, moved_to: Path | None = None) -> None:
    """Copy the checkpoint, and the logs up to it. A parent in this very folder has been `moved_to` another."""
    run, source, step = parent.run, parent.checkpoint.path, parent.checkpoint.step
    if moved_to and run.is_relative_to(here := folder.path.resolve()):
        run = moved_to / run.relative_to(here)
        if isinstance(source, Path):
            source = moved_to / source.relative_to(here)
    store = own_store(folder)
    try:
        if folder.mirror:
            folder.mirror.send()  # Checkpoints without a run.json would not be taken for ours.
        store.keep_only(())  # Of an attempt that never began.
        with store.adding(step) as draft:
            for name in (*parent.checkpoint.files, NAME):
                copy_file(source / name, draft / name)
            if isinstance(draft, Path):
                flush(*draft.rglob("*"), draft)
            open_checkpoint(draft)
        folder.inherit_logs(run, step)
        folder.reserve(folder.facts() | {"parent": {"run": parent.name, "step": step}})
        if folder.mirror:
            folder.mirror.send()
    except (OSError, Corrupt) as error:  # A parent that is still going may have pruned it meanwhile.
        raise InputError(f"--from: {source} cannot be copied to {folder.name}: {error}.") from None
