"""What a run is: `schema` names the keys, and `reading` gets them from a file, a dict or the command line."""

from treadle.config.reading import ConfigSource, load_config
from treadle.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
