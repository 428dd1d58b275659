"""What a run is: `schema` has the keys, `checks` makes them a `Config`, and `reading` gets one from its source."""

from treadle.config.checks import Config
from treadle.config.reading import ConfigSource, load_config

__all__ = ["Config", "ConfigSource", "load_config"]
