"""ms-swift's YAML, as a config of ours: `account` lists and tracks their keys, and `mapping` converts."""

from treadle.config.swift.account import Entry, is_their_config, is_theirs, require_support
from treadle.config.swift.mapping import convert

__all__ = ["Entry", "convert", "is_their_config", "is_theirs", "require_support"]
