"""`treadle report`: one HTML file. The runs are in it as JSON, which its script shows as text, never as markup."""

import base64
import hashlib
import itertools
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.images import data_url
from treadle.runs.explain import explain
from treadle.runs.folder import THUMBNAILS, read_facts
from treadle.runs.logs import Line, read_lines
from treadle.system.files import replace_text

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src '{digest}'">
<title>Treadle report</title>
<style>{style}</style>
<main><noscript>This report needs JavaScript.</noscript></main>
<script id="runs" type="application/json">{runs}</script>
<script>{script}</script>
</html>
"""


def write_report(folders: Sequence[Path], to: Path) -> Path:
    """`to` is the file, or a folder for it."""
    runs = [read_run(folder) for folder in folders]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder)} for run, folder in zip(runs, folders, strict=True)]
    style, *scripts = ((files(__package__) / name).read_text("utf-8") for name in ("style.css", "charts.js", "page.js"))
    script = "".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c")  # Nothing in it can then end its element.
    to = to / "report.html" if to.is_dir() else to
    if to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to is {to}, but should be a folder that exists or a name that ends in .html.")
    try:
        replace_text(to, _PAGE.format(digest=f"sha256-{digest}", style=style, runs=data, script=script))
    except OSError as error:
        raise InputError(f"{to} cannot be written: {error.strerror}. Choose another place with --to.") from None
    return to


MAX_CHARACTERS = 8 << 20  # Of episodes, from each of a run's two logs of them, and of its thumbnails.
_KEPT = (
    "step",
    "set",
    "group",
    "sample",
    "answer",
    "reward",
    "rewards",
    "advantage",
    "failures",
    "finish_reason",
    "images",
)


def read_run(folder: Path) -> dict[str, Any]:
    facts, config = read_facts(folder), folder / "config.yaml"
    episodes, every = _episodes(folder / "samples.jsonl")
    held_out = _episodes(folder / "eval_samples.jsonl")[0]
    return {
        "name": folder.resolve().name,
        "steps": facts.get("steps"),
        "finished": bool(facts.get("finished")),
        "config": config.read_text("utf-8", "replace") if config.is_file() else "",
        **{name: list(read_lines(folder / f"{name}.jsonl")) for name in ("metrics", "eval", "events")},
        "verdict": explain(folder),
        "episodes": episodes,
        "every": every,
        "held_out": held_out,
        "thumbnails": _thumbnails(folder, [*held_out, *reversed(episodes)]),
    }


def _thumbnails(folder: Path, episodes: Sequence[Line]) -> dict[str, str]:
    """By name, for as many of the episodes as fit."""
    stored, found, size = {path.stem: path for path in folder.glob(f"{THUMBNAILS}/*.jpg")}, {}, 0
    for name in (name for episode in episodes for name in episode.get("images", ())):
        if name in stored and size < MAX_CHARACTERS:
            found[name] = data_url(stored.pop(name).read_bytes(), "jpeg")
            size += len(found[name])
    return found


def _episodes(path: Path) -> tuple[list[Line], int]:
    """The episodes of every nth step, and n, which doubles until they fit. The first and the last step always stay."""
    kept: dict[int, tuple[list[Line], int]] = {}
    every, total = 1, 0
    for place, (_, lines) in enumerate(itertools.groupby(read_lines(path), lambda line: line["step"])):
        if (place - 1) % every and place - 1 in kept:
            total -= kept.pop(place - 1)[1]
        shown = [_shown(line) for line in lines]
        size = len(json.dumps(shown))
        kept[place] = (shown, size)
        total += size
        while total > MAX_CHARACTERS and len(kept) > 2:
            every *= 2
            kept = {at: it for at, it in kept.items() if at % every == 0 or at == place}
            total = sum(size for _, size in kept.values())
    return [line for shown, _ in kept.values() for line in shown], every


def _shown(line: Line) -> Line:
    """A turn's prompt is cut down to what the turn before had not said."""
    turns, said = [], ""
    for turn in line.get("turns") or [line]:
        prompt, completion = str(turn.get("prompt", "")), str(turn.get("completion", ""))
        turns.append([prompt.removeprefix(said), completion])
        said = prompt + completion
    credit = [[turn.get("reward"), turn.get("advantage")] for turn in line.get("turns") or ()]
    shown = {"turns": turns, **({"credit": credit} if any(it != [None, None] for it in credit) else {})}
    return {key: line[key] for key in _KEPT if key in line} | shown
