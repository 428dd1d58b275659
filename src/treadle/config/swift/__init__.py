"""ms-swift's YAML for Ray, as a config of ours: `account` lists and tracks their keys, and `mapping` converts."""

from treadle.config.swift.account import Entry, is_theirs, require_support
from treadle.config.swift.mapping import convert

__all__ = ["Entry", "convert", "is_theirs", "require_support"]
