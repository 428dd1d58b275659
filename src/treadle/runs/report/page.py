"""The report's one file. The runs are in it as JSON, and its script sets whatever they say as text, never as markup."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from treadle.devices.files import replace_text
from treadle.errors import InputError
from treadle.runs.report.contents import read_run

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src '{digest}'">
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
    digest = base64.b64encode(hashlib.sha256((script := "".join(scripts)).encode()).digest()).decode()
    data = json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c")  # Nothing in it can then end its element.
    to = to / "report.html" if to.is_dir() else to
    if to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to is {to}, but should be a folder that exists or a name that ends in .html.")
    try:
        replace_text(to, _PAGE.format(digest=f"sha256-{digest}", style=style, runs=data, script=script))
    except OSError as error:
        raise InputError(f"{to} cannot be written: {error.strerror}. Choose another place with --to.") from None
    return to
