"""What it takes to import bitsandbytes without it reaching the network."""

import functools
import importlib
import importlib.util
import logging
from typing import Any
from unittest import mock


@functools.cache
def import_offline() -> Any:
    """Its `functional` module, or None if it is not installed. Call this before peft does its own import.

    On a CPU with bf16, the import would download and run a kernel from the hub, which Treadle has no use for.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would warn of that kernel.
    with mock.patch("kernels.get_kernel", side_effect=ImportError):
        return importlib.import_module("bitsandbytes.functional")
