"""Pins each hub model to a commit, so that every worker and every resume of a run loads the same files."""

import contextlib
from pathlib import Path

from treadle.config import Config
from treadle.model.original import file_of, split_revision
from treadle.runs.folder import read_facts


def pinned(config: Config, resumes: bool) -> tuple[Config, dict[str, str]]:
    """The config with commits for its revisions, and the commit of each model as it was asked for."""
    folder = Path(config.output_dir).expanduser()
    commits = read_facts(folder).get("revisions", {}) if resumes and (folder / "run.json").is_file() else {}
    changes = {}
    for role in config.role_table.values():
        if role.model not in commits and not Path(split_revision(role.model)[0]).expanduser().exists():
            with contextlib.suppress(OSError, ValueError):  # Finding the model will explain it.
                commits[role.model] = Path(file_of(role.model, "config.json")).parent.name
        if role.model in commits:
            changes[role.model_key.removesuffix("model") + "revision"] = commits[role.model]
    return config.updated(changes), commits
