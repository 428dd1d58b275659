"""`treadle data`."""

import json

from treadle.cli.arguments import AsJson, DataFile, DataOverrides, notes_on_stderr
from treadle.errors import printable


def data(file: DataFile, overrides: DataOverrides = None, as_json: AsJson = False) -> None:
    """Show how a file of prompts is read."""
    from treadle.config.reading import load_data_config
    from treadle.data import survey
    from treadle.data.rows import Rows

    config = load_data_config(file, overrides or ())
    with notes_on_stderr():
        rows = Rows([file], config)
    if as_json:
        for prompt in survey.understood(rows, config):
            print(json.dumps({"messages": prompt.messages, "answer": prompt.answer}))
    else:
        print(printable("\n".join(survey.summary(rows, config))))
