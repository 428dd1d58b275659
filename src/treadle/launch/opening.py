"""A run's folder and inputs, made ready for training: as they are, after `--restart`, or as a branch."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from treadle.checkpoint.plugin import find_storage
from treadle.config import Config
from treadle.config.objects import with_texts
from treadle.launch.branch import adopt, check_branch, find_parent
from treadle.launch.inputs import Inputs, read_inputs
from treadle.launch.placement import check_job_size
from treadle.launch.revisions import Pinning
from treadle.launch.stores import open_store, reaching
from treadle.runs.display import Display
from treadle.runs.folder import RunFolder
from treadle.runs.pinned import PinnedInputs
from treadle.runs.restart import set_aside


def open_run(
    config: Config, file: str | None, start_from: str | None, restart: bool, display: Display, stack: ExitStack
) -> tuple[Inputs, RunFolder]:
    """Nothing is moved or copied until every input has been checked. `file` is the config's."""
    folder = stack.enter_context(closing(RunFolder(config.output_dir)))
    with reaching():
        open_store(config.checkpoint.to, folder, restart)
    storage = find_storage(config.checkpoint.storage, folder.mirror.url if folder.mirror else folder.path)
    parent = None if start_from is None else find_parent(start_from, folder, restart, storage, stack)
    facts = parent.checkpoint.run if parent else {} if restart else folder.facts()
    files = stack.enter_context(closing(PinnedInputs(folder.path, [parent.run] if parent else [])))
    inputs = read_inputs(config, stack, pinning=Pinning(files, facts.get("revisions", {})))
    check_job_size(inputs.config)
    if parent:
        check_branch(inputs, parent.checkpoint)
    aside = set_aside(folder, files, _named(inputs.config, file)) if restart else None
    if aside:
        display.say(f"The earlier run is now in {aside}", "bold")
    if aside or parent:
        folder.take_over()
        folder.reserve({"revisions": inputs.revisions.commits})
    if parent:
        adopt(parent, folder, aside)
        display.say(f"Branching from step {parent.checkpoint.step} of {parent.name}.", "bold")
    return replace(inputs, storage=storage), folder


def _named(config: Config, file: str | None) -> list[str]:
    """Each text that may be a path. A run's own config.yaml is written again."""
    texts = [file] if file and Path(file).name != "config.yaml" else []

    def note(text: str) -> str:
        texts.append(text)
        return text

    with_texts(config, note)
    return texts
