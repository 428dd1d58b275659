"""Writes the quickstart's questions, which are those of `treadle init`: `python make_data.py FOLDER`."""

import sys
from pathlib import Path

from treadle.cli.questions import data_files


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in data_files().items():
        (folder / name).write_text(text)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
