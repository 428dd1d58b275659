"""Pins each hub model to a commit, so that every worker and every resume of a run loads the same files."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from treadle.config import Config
from treadle.model.original import file_of, split_revision
from treadle.runs.folder import read_facts


@dataclass(frozen=True)
class Revisions:
    commits: dict[str, str]  # By each model as it was asked for.
    asked: dict[str, str | None]  # What the config had, by key. A run stores that, which suits any `model=` later.


def pinned(config: Config, resumes: bool) -> tuple[Config, Revisions]:
    """The config with commits for its revisions."""
    folder = Path(config.output_dir).expanduser()
    commits = read_facts(folder).get("revisions", {}) if resumes and (folder / "run.json").is_file() else {}
    changes: dict[str, str] = {}
    asked: dict[str, str | None] = {}
    for role in config.role_table.values():
        name, revision = split_revision(role.model)
        if role.model not in commits and not Path(name).expanduser().exists():
            with contextlib.suppress(OSError, ValueError):  # Finding the model will explain it.
                commits[role.model] = Path(file_of(role.model, "config.json")).parent.name
        if role.model in commits:
            key = role.model_key.removesuffix("model") + "revision"
            changes |= {role.model_key: name, key: commits[role.model]}
            asked[key] = revision
    return config.updated(changes), Revisions(commits, asked)
