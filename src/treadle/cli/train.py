"""`treadle train`."""

import treadle
from treadle.cli.arguments import ConfigFile, Overrides


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and write it and its logs to output_dir."""
    from treadle.config import load_config

    checked = load_config(config, overrides or ())  # Before torch is imported, which takes seconds.
    treadle.train(checked)
