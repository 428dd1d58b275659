"""The held-out scores of each prompt, as a run or `treadle eval --to` stores them and `treadle compare` reads them."""

import hashlib
import json
import logging
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError, summary
from treadle.records import Group
from treadle.runs.logs import Line, read_lines

log = logging.getLogger(__name__)


def score_line(step: int, name: str, groups: Sequence[Group]) -> Line:
    """For eval_scores.jsonl, which has every prompt whatever `log.samples` is."""
    samples = [
        {"group": group.draw, "row": group.prompt.row, "reward": episode.reward, "rewards": episode.scores}
        for group in groups
        for episode in group.episodes
    ]
    return {"step": step, "set": name, **_by_prompt(samples)}


def _by_prompt(samples: Iterable[Mapping[str, Any]]) -> Line:
    """A hash of each one's row, and the means of its samples."""
    groups = defaultdict(list)
    for sample in samples:
        parts = {f"rewards/{label}": score for label, score in sample["rewards"].items()}
        groups[sample["group"]].append((sample.get("row"), {"reward": sample["reward"], **parts}))
    metrics = dict.fromkeys(key for own in groups.values() for _, scores in own for key in scores)
    means = {key: [mean_of(scores.get(key) for _, scores in own) for own in groups.values()] for key in metrics}
    rows: list[Any] = [own[0][0] for own in groups.values()]
    return {"rows": None if None in rows else list(map(_hash, rows)), "scores": means}


def _hash(row: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(dict(row), sort_keys=True).encode()).hexdigest()[:12]


def mean_of(values: Iterable[float | None]) -> float | None:
    """Of those that are present."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


@dataclass(frozen=True)
class SetScores:
    rows: Sequence[str] | None  # None where the rows are known only by their places.
    scores: Mapping[str, Sequence[float | None]]  # By metric, then by prompt.
    means: Mapping[str, float]  # Of the metrics that have no value for each prompt.

    def keyed(self, metric: str, by_row: bool) -> dict[object, float]:
        seen, keyed = Counter[object](), {}
        for at, value in enumerate(self.scores[metric]):
            row: object = self.rows[at] if by_row and self.rows else at
            seen[row] += 1  # A set may have a row twice.
            keyed[row, seen[row]] = value
        return {key: float(value) for key, value in keyed.items() if value is not None}


@dataclass(frozen=True)
class Evaluated:
    """One model on some held-out sets."""

    name: str
    step: int | None  # Of a run.
    config: Mapping[str, Any]
    sets: Mapping[str, SetScores]


def read_evaluated(name: str) -> Evaluated:
    """`RUN` at its last evaluation, `RUN@STEP`, or a file of samples."""
    path, at = Path(name).expanduser(), re.fullmatch(r"(.+)@(\d{1,9})", name)
    try:
        if path.is_file():
            return _read_file(name, path)
        if at and not path.exists():
            return _read_run(name, Path(at[1]).expanduser(), int(at[2]))
        return _read_run(name, path, None)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(f"{name} is not as a run or `treadle eval --to` wrote it. {summary(error)}") from None


def _read_file(name: str, path: Path) -> Evaluated:
    config, sets = None, defaultdict(list)
    for line in read_lines(path):
        config = config or line.get("config")
        sets[line["set"]].append({key: line[key] for key in ("group", "row", "reward", "rewards")})
    if not isinstance(config, dict):
        raise InputError(f"{name} is not a file that `treadle eval --to` wrote: no line of it has a `config`.")
    return Evaluated(name, None, config, {it: _checked(_by_prompt(samples), {}) for it, samples in sets.items()})


def _read_run(name: str, folder: Path, step: int | None) -> Evaluated:
    if not (folder / "config.yaml").is_file():
        raise InputError(f"{name} is neither a run's folder nor a file that `treadle eval --to` wrote.")
    lines = list(read_lines(folder / "eval.jsonl"))
    if not (steps := sorted({line["step"] for line in lines})):
        raise InputError(f"{name} has no evaluation. Score its model with `treadle eval CONFIG model=RUN --to FILE`.")
    if step is not None and step not in steps:
        raise InputError(f"{name}: the run was evaluated only at steps {', '.join(map(str, steps))}.")
    step = steps[-1] if step is None else step
    stored = {line["set"]: line for line in read_lines(folder / "eval_scores.jsonl") if line["step"] == step}
    sets = {}
    for line in (line for line in lines if line["step"] == step):
        scores = stored.get(line["set"]) or _from_samples(folder, line)
        means = {key: line[key] for key in ("loss", "accuracy", "divergence") if line.get(key) is not None}
        sets[line["set"]] = _checked(scores, means)
    return Evaluated(name, step, dict(yaml.safe_load((folder / "config.yaml").read_bytes())), sets)


def _from_samples(folder: Path, line: Line) -> Line:
    """Version 0.1 stored no scores but those of the episodes that it kept."""
    place = line["step"], line["set"]
    samples = [it for it in read_lines(folder / "eval_samples.jsonl") if (it["step"], it["set"]) == place]
    if (kept := len({it["group"] for it in samples})) < line["count"]:
        log.warning(f"{folder} kept the scores of only {kept} of the {line['count']} prompts of `{line['set']}`.")
    return _by_prompt(samples)


def _checked(line: Line, means: Mapping[str, float]) -> SetScores:
    scores = {key: [it if it is None else float(it) for it in own] for key, own in line["scores"].items()}
    if line["rows"] and any(len(own) != len(line["rows"]) for own in scores.values()):
        raise ValueError("it has more or fewer scores than rows")
    return SetScores(line["rows"], scores, {key: float(value) for key, value in means.items()})
