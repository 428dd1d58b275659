"""Pins each input that could change or vanish, so that every worker and every resume of a run loads the same files.

A hub model is pinned to a commit. An object in memory, another run's weights or an adapter gets a copy in `pinned/`.
"""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from treadle.config import Config
from treadle.config.objects import InMemory, with_texts
from treadle.data.memory import write_rows
from treadle.errors import InputError
from treadle.launch.references import adapter_folder, is_run, model_folder
from treadle.model.original import file_of, split_revision
from treadle.model.saving import save_loaded
from treadle.runs.folder import read_facts
from treadle.runs.pinned import NAME, PinnedInputs, is_pinned


@dataclass(frozen=True)
class Revisions:
    commits: dict[str, str]  # By each model as it was asked for: its commit, or its name in `pinned/`.
    asked: dict[str, str | None]  # What the config had, by key. A run stores that, which suits any `model=` later.

    def with_names(self, config: Config) -> Config:
        """Folders in `pinned/` get back the names that they were asked for by. Commits stay."""
        return config.updated({key: it for key, it in self.asked.items() if not key.endswith("revision")})


@dataclass(frozen=True)
class Pinning:
    files: PinnedInputs
    known: Mapping[str, str]  # The `commits` of the run that this one goes on from.

    @classmethod
    def temporary(cls, config: Config, stack: ExitStack, resumes: bool) -> Self:
        """For a command that writes nothing in the run's folder."""
        run = Path(config.output_dir).expanduser()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-")))
        known = read_facts(run).get("revisions", {}) if resumes and (run / "run.json").is_file() else {}
        return cls(PinnedInputs(scratch, [run], lasting=False), known)


def stored(config: Config, files: PinnedInputs) -> Config:
    """The config with a path into `pinned/` for each of its objects."""

    def path_of(text: str) -> str:
        it = config.objects.get(text)
        return str(_store(it, files, config.trust_remote_code)) if it else files.adopt(text)

    return with_texts(config, path_of).holding({})


def _store(it: InMemory, files: PinnedInputs, trust_remote_code: bool) -> Path:
    if it.kind == "rows":
        name = re.sub(r"[^\w.-]", "_", f"{it.key}.jsonl")
        return files.add("rows", lambda folder: write_rows(it.value, it.key, folder / name)) / name
    model, tokenizer = it.value
    with _under(it.key):
        return files.add("model", functools.partial(save_loaded, model, tokenizer, trust_remote_code))


def pinned(config: Config, pinning: Pinning, training: bool = True, weights: bool = True) -> tuple[Config, Revisions]:
    """The config with commits for its revisions, and plain folders for its other models."""
    commits: dict[str, str] = {}
    changes: dict[str, str | None] = {}
    asked: dict[str, str | None] = {}

    def pin(key: str, name: str, label: str, make: Callable[[], Path | None]) -> None:
        with _under(key):
            folder = _pinned_folder(pinning, commits.get(label) or pinning.known.get(label), name, make)
        if folder:
            changes[key], asked[key] = str(folder.absolute()), _value(config, key)
            commits.update({label: folder.name} if re.fullmatch(NAME, folder.name) else {})

    for role in config.namings:
        name, revision = split_revision(role.model)
        key = role.model_key.removesuffix("model") + "revision"
        if commit := commits.get(role.model) or pinning.known.get(role.model) or _commit(role.model):
            commits[role.model] = commit
        if commit and not re.fullmatch(NAME, commit):
            changes |= {role.model_key: name, key: commit}
            asked[key] = revision
        elif role.model_key not in changes:
            pin(role.model_key, role.model, role.model, functools.partial(_model, config, role.model, pinning, weights))
            if role.model_key in changes and role.model != asked[role.model_key]:  # It has a `revision`.
                changes[key], asked[key] = None, revision
    for role in config.roles_that("trains") if training else ():
        if (lora := _value(config, f"{role.key}.lora")) and lora.init:
            make = functools.partial(adapter_folder, lora.init, pinning.files)
            pin(f"{role.key}.lora.init", lora.init, f"the adapter of {lora.init}", make)
    return config.updated(changes), Revisions(commits, asked)


def _commit(model: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):  # Finding the model will explain it.
        if not Path(split_revision(model)[0]).expanduser().exists():
            return Path(file_of(model, "config.json")).parent.name
    return None


def _model(config: Config, name: str, pinning: Pinning, weights: bool) -> Path | None:
    folder, run = (Path(it).expanduser().resolve() for it in (name, config.output_dir))
    if folder == run / "model" and folder.is_dir() and is_run(run):  # This very run will write over it.
        return pinning.files.copy("model", folder)
    return None if is_pinned(name) else model_folder(name, pinning.files, config.trust_remote_code, weights)


def _pinned_folder(pinning: Pinning, known: str | None, name: str, make: Callable[[], Path | None]) -> Path | None:
    if known and (folder := pinning.files.find(known)):
        return folder
    folder = make()
    if known and pinning.files.lasting and (not folder or folder.name != known):
        raise InputError(f"the run's copy of {name}, pinned/{known}, is gone, and {name} has changed since.")
    return folder


def _value(config: Config, key: str) -> Any:
    value: Any = config
    for part in key.split("."):
        value = value[int(part)] if isinstance(value, tuple) else dict(value)[part]
    return value


@contextlib.contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
