"""`treadle data`."""

import json
import sys
from contextlib import closing

from treadle.cli.arguments import AsJson, DataFile, DataOverrides
from treadle.errors import printable


def data(file: DataFile, overrides: DataOverrides = None, as_json: AsJson = False) -> None:
    """Show how a file of prompts, chats or pairs is read."""
    from treadle.system import imports

    with imports.without_gc():
        from treadle.config.reading import load_data_config
        from treadle.data import survey
        from treadle.data.rows import Rows
        from treadle.runs.display import Display

    config = load_data_config(file, overrides or ())
    with closing(Display(live=not (as_json and sys.stdout.isatty()))):  # Rows would be printed through the bar.
        rows = Rows([file], config)
        config = survey.with_layout(rows, config)
        if as_json:
            for row in survey.as_objects(rows, config):
                print(json.dumps(row))
            return
        summary = "\n".join(survey.summary(rows, config))
    print(printable(summary))
