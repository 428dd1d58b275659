"""A name that stands for weights without being a model's folder: a run, one of its checkpoints, or a peft adapter."""

import contextlib
import functools
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import snapshot_download

from treadle.checkpoint.store import NAME, Checkpoint, use_checkpoint
from treadle.errors import InputError
from treadle.launch.export import export
from treadle.launch.stores import reaching, store_of
from treadle.model import lora
from treadle.model.adapter_files import SETTINGS, read_settings
from treadle.model.loading import find_model
from treadle.model.original import file_of, split_revision, tensor_files
from treadle.model.saving import save_merged
from treadle.runs.folder import read_facts
from treadle.runs.pinned import PinnedInputs
from treadle.system.files import write_files

_ADAPTER_FILES = ["adapter_*", "*token*", "*.jinja", "vocab.*", "merges.txt"]


@dataclass(frozen=True)
class RunReference:
    """`RUN`, `RUN@STEP`, or a checkpoint's folder."""

    path: Path
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """It need not exist. The name of a folder that does is never taken apart."""
        path, at = Path(text).expanduser(), re.fullmatch(r"(.+)@(\d{1,9})", text)
        if at and not path.exists():
            return cls(Path(at[1]).expanduser().resolve(), int(at[2]))
        path = path.resolve()
        named = re.fullmatch(r"step-(\d{6,9})", path.name)
        return cls(path.parents[1], int(named[1])) if named and path.parent.name == "checkpoints" else cls(path)

    def __str__(self) -> str:
        return str(self.path) if self.step is None else f"{self.path}@{self.step}"

    @property
    def exists(self) -> bool:
        return (self.path / NAME).is_file() or is_run(self.path) or bool(store_of(self.path).steps())

    @property
    @reaching()
    def finished(self) -> bool:
        """Whether the run's `model/` has the weights that are meant."""
        if not (is_run(self.path) and (self.path / "model").is_dir()):
            return False
        facts = read_facts(self.path)
        if self.step is None:
            return bool(facts.get("finished"))
        pruned = self.step not in store_of(self.path).steps()
        return pruned and bool(facts.get("finished")) and facts["steps"] == self.step

    @reaching()
    def checkpoint(self, check: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint) -> Checkpoint:
        """Without a step, the newest sound one. `check` may look further than the manifest, and raise `Corrupt`."""
        if not self.exists:
            raise InputError(f"{self.path} is not a run's folder or a checkpoint's.")
        return use_checkpoint(self.path, store_of(self.path), self.step, check)


def is_run(folder: Path) -> bool:
    """A model's folder may have a run.json of its own."""
    return (folder / "run.json").is_file() and not (folder / "config.json").is_file()


def model_folder(name: str, pins: PinnedInputs, trust_remote_code: bool, weights: bool = True) -> Path | None:
    """A plain folder of the model, or None if the name is one already. Unless `weights` are needed, none is written."""
    run = _run_named(name)
    if run and run.finished:
        return pins.copy("model", run.path / "model")
    if run:
        newest = run.checkpoint()  # An export passes over one whose tensors turn out to be corrupt.
        if weights:
            return pins.add("model", functools.partial(export, run.path, run.step))
        return pins.add("model", functools.partial(write_files, files=newest.description()))
    if not (adapter := _adapter_named(name)):
        return None
    settings = read_settings(adapter)
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(f"{adapter / SETTINGS} does not name the adapter's base, as base_model_name_or_path.")
    base = f"{base}@{settings['revision']}" if settings.get("revision") and not Path(base).exists() else base
    try:
        source = find_model(base, trust_remote_code, needs_tokenizer=weights)
    except InputError as error:
        raise InputError(f"the base of the adapter {name} is needed. {error}") from None
    if not weights:
        return Path(file_of(source.reference, "config.json")).parent
    return pins.add("model", functools.partial(save_merged, source, adapter, settings.get("task_type") == "SEQ_CLS"))


def adapter_folder(name: str, pins: PinnedInputs) -> Path:
    """A folder in peft's format."""
    run = _run_named(name)
    if run and run.finished and (run.path / "adapter").is_dir():
        return pins.copy("adapter", run.path / "adapter")
    if run:
        if run.finished or not (checkpoint := run.checkpoint()).run["config"]["train"]["lora"]:
            raise InputError(f"the run {name} trained all its weights, so it has no adapter. Give it as `model`.")
        return pins.add("adapter", functools.partial(export, run.path, checkpoint.step, adapter=True))
    if not (adapter := _adapter_named(name)):
        raise InputError(f"{name} is not a LoRA run, one of its checkpoints, or a peft adapter with an {SETTINGS}.")
    if not (adapter / lora.TENSORS).is_file():
        raise InputError(f"{name} has no adapter_model.safetensors. Save it again with peft.")
    files = [adapter / SETTINGS, adapter / lora.TENSORS]  # A trainer's folder holds much else.
    return pins.add("adapter", lambda folder: [shutil.copyfile(file, folder / file.name) for file in files])


def _run_named(name: str) -> RunReference | None:
    run = RunReference.parse(name)
    if run.path.name == "adapter" and RunReference(run.path.parent).finished:
        return RunReference(run.path.parent)  # Its `model/` is the same, and needs no base.
    if run.step is None and not run.exists and is_run(Path(name.rpartition("@")[0] or name).expanduser()):
        raise InputError(f"{name} should have a step's number after its @.")
    return run if run.exists else None


def _adapter_named(name: str) -> Path | None:
    """Of one on the hub, the folder that it is downloaded to."""
    folder = Path(name).expanduser()
    if not folder.exists():
        try:
            file_of(name, SETTINGS)
        except (OSError, ValueError):
            return None
        repository, revision = split_revision(name)
        with contextlib.suppress(OSError):  # With no network, there is only what has been downloaded.
            snapshot_download(repository, revision=revision, allow_patterns=_ADAPTER_FILES)
        folder = Path(file_of(name, SETTINGS)).parent
    return folder if (folder / SETTINGS).is_file() and not tensor_files(str(folder)) else None
