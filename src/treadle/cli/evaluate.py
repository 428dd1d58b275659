"""`treadle eval`."""

import treadle
from treadle.cli.arguments import AsJson, ConfigFile, Overrides
from treadle.errors import printable


def evaluate(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Score a model on data.eval. For a trained one, add model=RUN. To keep samples, add output_dir=DIR."""
    from treadle.config import load_config
    from treadle.runs.display import eval_summary
    from treadle.runs.folder import to_json
    from treadle.runtime.torchrun_job import joined

    with joined():
        load_config(config, overrides or (), trains=False)  # Before torch is imported, which takes seconds.
        lines = treadle.evaluate(config, overrides or ())
    for line in lines:
        print(to_json(line) if as_json else printable(eval_summary(line)))
